//! The type of the elements that a collective moves, as a run-time value.

use gin_base::fail;
use gin_host::{DataType, Result, UntypedBuffer};
use std::fmt;

/// An element type: either any of Rust's plain types, or one or more numbers of a [`DataType`].
///
/// The collectives only copy such elements, so they need just a size, and a name for the members to
/// compare. A `DataType` has the same name as its Rust type, so typed and untyped calls match.
#[derive(Clone, Copy)]
pub struct ElementType {
    /// It may have module paths in it.
    scalar_name: &'static str,
    scalar_size: usize,
    components: usize,
}

impl ElementType {
    pub fn of<T>() -> Self {
        Self { scalar_name: std::any::type_name::<T>(), scalar_size: size_of::<T>(), components: 1 }
    }

    /// An array of `components` numbers.
    pub fn array(data_type: DataType, components: usize) -> Self {
        Self { scalar_name: data_type.name(), scalar_size: data_type.size(), components }
    }

    /// In bytes.
    pub fn size(self) -> usize {
        self.scalar_size.saturating_mul(self.components)
    }

    /// How many whole elements `buffer` holds. It must have been made of bytes, or of elements or
    /// numbers of this size. `name` is what an error calls it.
    pub fn len_of(self, buffer: &UntypedBuffer, name: impl fmt::Display) -> Result<usize> {
        let size = buffer.element().size();
        if ![1, self.scalar_size, self.size()].contains(&size) {
            fail!(
                InvalidInput,
                "{name} has elements of {size} bytes, but must have bytes or elements of type {self}"
            );
        }
        Ok(buffer.byte_len() / self.size().max(1))
    }
}

impl From<DataType> for ElementType {
    fn from(data_type: DataType) -> Self {
        Self::array(data_type, 1)
    }
}

/// The name of the Rust type without its module paths, which differ between programs.
impl fmt::Display for ElementType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.components != 1 {
            return write!(f, "[{}; {}]", self.scalar_name, self.components);
        }
        let ends_path = |letter: char| "<>[]();, ".contains(letter);
        for path in self.scalar_name.split_inclusive(ends_path) {
            f.write_str(path.rsplit(':').next().unwrap_or(path))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn type_names_lose_their_paths() {
        let name = ElementType::of::<[Option<gin_device::Bf16>; 2]>();
        assert_eq!(name.to_string(), "[Option<Bf16>; 2]");
    }
}
