//! Element types that are known only at run time.

use crate::error::{Error, Result, fail};
use std::alloc::Layout;
use std::fmt;
use std::str::FromStr;

macro_rules! data_types {
    ($($(#[$doc:meta])* $variant:ident = $code:literal, $rust:ty, [$name:literal $(, $alias:literal)*];)*) => {
        /// The type of a buffer's elements, for callers that have no Rust type to name. It corresponds to
        /// `ncclDataType_t`, and has the same codes. Types that NCCL lacks have codes from 64 on.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        #[repr(i32)]
        pub enum DataType {
            $($(#[$doc])* $variant = $code,)*
        }

        impl DataType {
            /// Every type, in the order of their codes.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The size and alignment of one element.
            pub const fn layout(self) -> Layout {
                match self {
                    $(Self::$variant => Layout::new::<$rust>(),)*
                }
            }

            /// The name of its Rust type, followed by those that NCCL and PyTorch use.
            const fn names(self) -> &'static [&'static str] {
                match self {
                    $(Self::$variant => &[$name $(, $alias)*],)*
                }
            }
        }
    };
}

data_types! {
    /// `i8`.
    I8 = 0, i8, ["i8", "int8"];
    /// `u8`.
    U8 = 1, u8, ["u8", "uint8"];
    /// `i32`.
    I32 = 2, i32, ["i32", "int32"];
    /// `u32`.
    U32 = 3, u32, ["u32", "uint32"];
    /// `i64`.
    I64 = 4, i64, ["i64", "int64"];
    /// `u64`.
    U64 = 5, u64, ["u64", "uint64"];
    /// IEEE half precision.
    F16 = 6, gin_device::F16, ["F16", "float16", "half"];
    /// `f32`.
    F32 = 7, f32, ["f32", "float32", "float"];
    /// `f64`.
    F64 = 8, f64, ["f64", "float64", "double"];
    /// bfloat16.
    Bf16 = 9, gin_device::Bf16, ["Bf16", "bfloat16"];
    /// FP8 with four bits of exponent and three of mantissa.
    F8E4M3 = 10, gin_device::F8E4M3, ["F8E4M3", "float8_e4m3fn"];
    /// FP8 with five bits of exponent and two of mantissa.
    F8E5M2 = 11, gin_device::F8E5M2, ["F8E5M2", "float8_e5m2"];
    /// `i16`.
    I16 = 64, i16, ["i16", "int16"];
    /// `u16`.
    U16 = 65, u16, ["u16", "uint16"];
    /// A byte that is zero or one.
    Bool = 66, bool, ["bool"];
}

impl DataType {
    /// The bytes of one element.
    pub const fn size(self) -> usize {
        self.layout().size()
    }

    /// The name of its Rust type, such as `f32` or `Bf16`.
    pub const fn name(self) -> &'static str {
        self.names()[0]
    }

    /// Its number, which no release changes.
    pub const fn code(self) -> i32 {
        self as i32
    }

    /// The type that has that [`code`](Self::code).
    pub fn from_code(code: i32) -> Result<Self> {
        match Self::ALL.iter().find(|known| known.code() == code) {
            Some(&known) => Ok(known),
            None => fail!(InvalidInput, "no data type has the code {code}"),
        }
    }
}

impl fmt::Display for DataType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// Takes Rust's names and those of NCCL and PyTorch, such as `bf16` and `bfloat16`, in any letter case.
impl FromStr for DataType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        for &known in Self::ALL {
            if known.names().iter().any(|name| name.eq_ignore_ascii_case(text.trim())) {
                return Ok(known);
            }
        }
        let names = Vec::from_iter(Self::ALL.iter().map(|known| known.name()));
        fail!(InvalidInput, "{text:?} is not a data type; choose from {}", names.join(", "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn codes_and_sizes_are_nccls() {
        let nccl = [
            ("int8", 1),
            ("uint8", 1),
            ("int32", 4),
            ("uint32", 4),
            ("int64", 8),
            ("uint64", 8),
            ("half", 2),
            ("float", 4),
            ("double", 8),
            ("bfloat16", 2),
            ("f8e4m3", 1),
            ("f8e5m2", 1),
        ];
        for (code, (name, size)) in nccl.into_iter().enumerate() {
            let by_code = DataType::from_code(code as i32).unwrap();
            assert_eq!(name.parse::<DataType>().unwrap(), by_code);
            assert_eq!(by_code.size(), size);
        }
    }

    #[test]
    fn an_unknown_type_is_refused_by_name() {
        assert_eq!(" BF16\r\n".parse::<DataType>().unwrap(), DataType::Bf16);
        assert!("real".parse::<DataType>().unwrap_err().to_string().contains("\"real\" is not"));
        assert!(DataType::from_code(-1).unwrap_err().to_string().contains("code -1"));
    }
}
