//! The settings of a halo plan: its fields, and how they are received.

use crate::element::ElementType;
use crate::regions::Receive;
use bytemuck::Pod;
use gin_base::fail;
use gin_host::{DataType, Result, UntypedWindow};
use std::fmt;

/// The fields that a [`Halo`](crate::Halo) exchanges, and how. A team's members give the same, except for `sms`.
#[derive(Clone, Debug, Default)]
pub struct HaloOptions {
    pub(super) fields: Vec<FieldType>,
    pub(super) receive: Receive,
    pub(super) sms: Option<usize>,
}

/// What one field has at each point.
#[derive(Clone)]
pub(super) struct FieldType {
    element: ElementType,
    components: usize,
    /// Whether a window of bytes may hold the field too.
    is_untyped: bool,
}

impl FieldType {
    pub fn point_bytes(&self) -> usize {
        self.element.size().saturating_mul(self.components)
    }

    /// Fails unless the elements of `window` suit this field, which is the plan's field `number`.
    pub fn check_elements(&self, number: usize, window: &UntypedWindow) -> Result<()> {
        let size = window.element().size();
        let planned = self.element.size();
        if size != planned && !(self.is_untyped && size == 1) {
            fail!(
                InvalidInput,
                "field {number} has elements of {size} bytes, but the plan's have {planned}"
            );
        }
        Ok(())
    }
}

/// The members compare this text.
impl fmt::Debug for FieldType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} x {} ({} bytes)", self.components, self.element, self.point_bytes())
    }
}

impl HaloOptions {
    /// Adds a field with one `T` at each point.
    #[must_use]
    pub fn field<T: Pod>(self) -> Self {
        self.field_of::<T>(1)
    }

    /// Adds a field with `components` consecutive `T`s at each point, such as the levels of a column.
    #[must_use]
    pub fn field_of<T: Pod>(mut self, components: usize) -> Self {
        self.fields.push(FieldType {
            element: ElementType::of::<T>(),
            components,
            is_untyped: false,
        });
        self
    }

    /// [`field_of`](Self::field_of) for a type that is known only at run time. The field's window has been
    /// made with elements of that type's size, or with bytes.
    #[must_use]
    pub fn field_untyped(mut self, data_type: DataType, components: usize) -> Self {
        self.fields.push(FieldType { element: data_type.into(), components, is_untyped: true });
        self
    }

    /// Where the halo first lands.
    #[must_use]
    pub fn receive(self, receive: Receive) -> Self {
        Self { receive, ..self }
    }

    /// The most SMs that a launch takes. By default it is this rank's share of the GPU.
    #[must_use]
    pub fn sms(self, sms: usize) -> Self {
        Self { sms: Some(sms), ..self }
    }

    /// What a team's members must agree on.
    pub(super) fn common(&self) -> String {
        format!("fields: {:?}, receive: {:?}", self.fields, self.receive)
    }

    /// The bytes at one point of all the fields together.
    pub(super) fn point_bytes(&self) -> usize {
        self.fields.iter().map(FieldType::point_bytes).fold(0, usize::saturating_add)
    }
}
