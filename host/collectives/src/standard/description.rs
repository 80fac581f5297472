//! A standard call in words. The members compare a hash of them, and errors quote them.

use super::schedule::Collective;
use crate::element::ElementType;
use gin_host::UntypedWindow;
use gin_standard_kernels::operator;
use std::fmt;

/// Everything that the members of a call must agree on.
pub struct Description<'a> {
    pub collective: Collective,
    pub count: usize,
    pub element: ElementType,
    /// The destination and the source, if the call works on the other members' copies of them.
    pub windows: Option<(&'a UntypedWindow, &'a UntypedWindow)>,
}

impl fmt::Display for Description<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { collective, count, element, windows } = self;
        write!(f, "`{}` of {count} {element}", collective.name())?;
        if let Collective::ReduceScatter(reduction) | Collective::AllReduce(reduction) = collective
        {
            f.write_str(match reduction.operator {
                operator::MIN => " by Min",
                operator::MAX => " by Max",
                _ => " by Sum",
            })?;
        } else {
            // Two of the application's own types may have one name and different sizes.
            write!(f, " ({} bytes)", count * element.size())?;
        }
        if let Collective::Broadcast { root } = collective {
            write!(f, " with root {root}")?;
        }
        if let Some((to, from)) = windows {
            write!(f, " from window {} to window {}", from.id(), to.id())?;
        }
        Ok(())
    }
}
