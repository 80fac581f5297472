//! A call in words. Members compare a hash of them, and errors quote them.

use super::schedule::Collective;
use gin_host::TypeName;
use gin_host::Window;
use gin_standard_kernels::operator;
use std::fmt;

/// All that the members of a call with elements of type `T` must agree on.
pub struct Description<'a, T> {
    pub collective: Collective,
    pub count: usize,
    /// The destination and the source, if the call works on the other members' copies of them.
    pub windows: Option<(&'a Window<T>, &'a Window<T>)>,
}

impl<T> fmt::Display for Description<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { collective, count, windows } = self;
        write!(f, "`{}` of {count} {}", collective.name(), TypeName::<T>::default())?;
        match collective {
            Collective::ReduceScatter(reduction) | Collective::AllReduce(reduction) => f
                .write_str(match reduction.operator {
                    operator::MIN => " by Min",
                    operator::MAX => " by Max",
                    _ => " by Sum",
                })?,
            // The application's own types may share a name, but not a size.
            _ => write!(f, " ({} bytes)", count * size_of::<T>())?,
        }
        if let Collective::Broadcast { root } = collective {
            write!(f, " with root {root}")?;
        }
        match windows {
            Some((to, from)) => write!(f, " from window {} to window {}", from.id(), to.id()),
            None => Ok(()),
        }
    }
}
