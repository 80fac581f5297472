//! The kinds of errors, each with a number and a name that other languages can rely on.

/// Defines [`ErrorKind`] from one row for each kind: its variant, its code and its name.
macro_rules! error_kinds {
    ($($(#[$doc:meta])+ $variant:ident = ($code:literal, $name:literal),)+) => {
        /// The kinds of [`Error`](super::Error).
        ///
        /// Each has a [`code`](Self::code) and a [`name`](Self::name), which are the same in every
        /// release. The code 0 stands for success, and no kind has it.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
        #[non_exhaustive]
        pub enum ErrorKind {
            $($(#[$doc])+ $variant,)+
        }

        impl ErrorKind {
            /// Every kind, in the order of their codes.
            pub const ALL: &'static [Self] = &[$(Self::$variant),+];

            /// Its number, which is positive, and is never changed or given to another kind.
            pub const fn code(self) -> i32 {
                match self {
                    $(Self::$variant => $code,)+
                }
            }

            /// Its name in `snake_case`, such as `invalid_input`, which is never changed.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)+
                }
            }
        }
    };
}

// Add new kinds at the end. Besides its code, a kind's place in this list is fixed too, since the
// bootstrap handshake sends it between releases.
error_kinds! {
    /// A setting, an environment variable or an argument is not acceptable.
    InvalidInput = (1, "invalid_input"),
    /// A device, a connection or memory could not be set up, here or on another rank.
    Setup = (2, "setup"),
    /// The ranks disagree on a setting, a size, or their collective calls.
    Mismatch = (3, "mismatch"),
    /// A wait on the host passed the timeout.
    Timeout = (4, "timeout"),
    /// The communicator was aborted.
    Aborted = (5, "aborted"),
    /// A launch does not fit the device, or its kernel was not loaded.
    LaunchRefused = (6, "launch_refused"),
    /// A kernel faulted. See [`Error::kernel_fault`](super::Error::kernel_fault).
    Kernel = (7, "kernel"),
    /// An operation was refused or lost. See [`Error::completion`](super::Error::completion).
    Transfer = (8, "transfer"),
    /// The GPU's driver failed.
    Device = (9, "device"),
    /// A defect in gin-rt or in a NIC's driver.
    Internal = (10, "internal"),
    /// Another rank has died, frozen, aborted or left. See [`Error::culprit`](super::Error::culprit).
    PeerFailed = (11, "peer_failed"),
    /// The simulator has found a bug. `simulate` gives it as fields.
    Simulation = (12, "simulation"),
}

impl ErrorKind {
    /// The kind with that [`code`](Self::code). It is `None` for 0, and for a code of a later release.
    pub fn from_code(code: i32) -> Option<Self> {
        Self::ALL.iter().copied().find(|kind| kind.code() == code)
    }

    /// The kind with that [`name`](Self::name), in any letter case.
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|kind| kind.name().eq_ignore_ascii_case(name))
    }
}

#[cfg(test)]
mod tests {
    use super::ErrorKind::{self, *};

    /// Programs in other languages are built against these. Rows may only be added.
    const RELEASED: [(ErrorKind, i32, &str); 12] = [
        (InvalidInput, 1, "invalid_input"),
        (Setup, 2, "setup"),
        (Mismatch, 3, "mismatch"),
        (Timeout, 4, "timeout"),
        (Aborted, 5, "aborted"),
        (LaunchRefused, 6, "launch_refused"),
        (Kernel, 7, "kernel"),
        (Transfer, 8, "transfer"),
        (Device, 9, "device"),
        (Internal, 10, "internal"),
        (PeerFailed, 11, "peer_failed"),
        (Simulation, 12, "simulation"),
    ];

    #[test]
    fn codes_and_names_never_change_and_convert_back() {
        assert_eq!(ErrorKind::ALL, RELEASED.map(|(kind, ..)| kind));
        for (place, (kind, code, name)) in RELEASED.into_iter().enumerate() {
            assert_eq!((kind.code(), kind.name()), (code, name));
            assert_eq!(ErrorKind::from_code(code), Some(kind));
            assert_eq!(ErrorKind::from_name(name), Some(kind));
            assert_eq!(ErrorKind::from_name(&name.to_uppercase()), Some(kind));
            assert_eq!(postcard::to_stdvec(&kind).unwrap(), [place as u8]);
        }
    }

    #[test]
    fn the_manual_lists_each_code_and_name() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/host.md");
        let page = std::fs::read_to_string(path).unwrap();
        for kind in ErrorKind::ALL {
            let row = format!("| `{kind:?}` | {} | `{}` |", kind.code(), kind.name());
            assert!(page.contains(&row), "docs/host.md lacks the row {row}");
        }
    }

    #[test]
    fn success_and_unknown_codes_are_no_kind() {
        assert_eq!([0, -1, 1000].map(ErrorKind::from_code), [None; 3]);
        assert_eq!(["", "success"].map(ErrorKind::from_name), [None; 2]);
    }
}
