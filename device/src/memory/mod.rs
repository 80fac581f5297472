//! Bounds-checked views of memory. They never hand out references, because kernels can race.

mod atomic;
mod buffer;
mod packet;
mod range;
mod remote;
#[cfg(not(target_arch = "nvptx64"))]
mod slices;
mod window;

pub use atomic::{Atomic, AtomicInteger, AtomicValue};
pub use buffer::Buffer;
pub use packet::{Packet, PacketPair};
pub(crate) use range::{fits, same_length};
pub use remote::Remote;
pub(crate) use remote::WindowRef;
pub use window::Window;
