//! Debug output from a kernel.

use crate::arch;
use crate::gin::Gin;
use core::ffi::CStr;
use core::fmt::{self, Write};

/// Prints a line from a kernel, after the rank, block and thread. Lines are cut at 255 bytes, and
/// on a GPU they appear when the launch ends.
///
/// ```
/// # use gin_device::prelude::*;
/// # fn report(gin: Gin, sum: f32) {
/// debug_print!(gin, "sum = {sum:.2}");
/// # }
/// ```
#[macro_export]
macro_rules! debug_print {
    ($gin:expr, $($format:tt)+) => {
        $crate::Gin::print($gin, ::core::format_args!($($format)+))
    };
}

/// A buffer for one line of output, which always ends in a zero byte.
struct Line {
    bytes: [u8; 256],
    len: usize,
}

impl Write for Line {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        for (to, &byte) in self.bytes[..255].iter_mut().skip(self.len).zip(text.as_bytes()) {
            *to = byte;
            self.len += 1;
        }
        Ok(())
    }
}

impl Gin {
    #[doc(hidden)]
    #[inline(always)]
    pub fn print(self, message: fmt::Arguments) {
        print_line(self.rank(), message);
    }
}

#[inline(never)]
fn print_line(rank: usize, message: fmt::Arguments) {
    let at = arch::position();
    let mut line = Line { bytes: [0; 256], len: 0 };
    let block = at.block_in_grid();
    let thread = at.thread_in_block();
    // If a value fails to format itself, what came before it is still worth printing.
    let _ = write!(line, "[rank {rank} block {block} thread {thread}] {message}");
    if let Ok(text) = CStr::from_bytes_until_nul(&line.bytes) {
        arch::print(text);
    }
}
