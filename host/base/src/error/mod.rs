//! The one error type of the host API.

mod kind;

pub use kind::ErrorKind;

use crate::report::HangReport;
use gin_device::{Fault, FaultKind};
use gin_proxy::{AllgatherError, Cause, CompletionError, SetupError, TransferError};
use std::fmt;

/// The result of a host call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A launch's first fault, and where it happened.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KernelFault {
    /// The rank that ran the kernel.
    pub rank: usize,
    /// The kernel's name.
    pub kernel: &'static str,
    /// The block's index in the grid.
    pub block: usize,
    /// The thread's index in the block.
    pub thread: usize,
    /// What went wrong.
    pub fault: Fault,
    /// The source file and line of the call, if known.
    pub location: Option<(String, u32)>,
    /// For a timeout: who had signalled, and the state of the rings.
    pub report: Option<HangReport>,
}

impl KernelFault {
    #[doc(hidden)]
    pub fn new(
        rank: usize,
        kernel: &'static str,
        [block, thread]: [usize; 2],
        fault: Fault,
        location: Option<(String, u32)>,
    ) -> Self {
        Self { rank, kernel, block, thread, fault, location, report: None }
    }
}

/// Why a host call failed.
#[derive(Clone)]
pub struct Error(Box<Details>);

/// The contents of an [`Error`], which are boxed to keep each `Result` small.
#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: String,
    kernel_fault: Option<KernelFault>,
    completion: Option<CompletionError>,
    culprit: Option<usize>,
    /// The ranks for which a wait on the host timed out.
    awaited: Vec<usize>,
    /// See [`Error::is_out_of_step`].
    is_out_of_step: bool,
}

impl Error {
    /// What kind of error this is.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The fault, if a kernel had one.
    pub fn kernel_fault(&self) -> Option<&KernelFault> {
        self.0.kernel_fault.as_ref()
    }

    /// The rank whose failure led to this error, if one did. It is the first cause, and not a rank
    /// that gave up after it.
    pub fn culprit(&self) -> Option<usize> {
        self.0.culprit
    }

    /// The failed request, if one is the cause.
    pub fn completion(&self) -> Option<&CompletionError> {
        self.0.completion.as_ref()
    }
}

/// How the other crates of gin-rt make errors, add to them and look into them.
#[doc(hidden)]
impl Error {
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self(Box::new(Details {
            kind,
            message: message.to_string(),
            kernel_fault: None,
            completion: None,
            culprit: None,
            awaited: Vec::new(),
            is_out_of_step: false,
        }))
    }

    /// The error for a kernel's fault. `text` is the message of its panic or its own report, and may
    /// be empty. `cause` is what led to the fault, such as a failed transfer.
    pub fn of_kernel(fault: KernelFault, text: &str, cause: Option<Error>) -> Self {
        let KernelFault { rank, kernel, block, thread, .. } = fault;
        let mut message =
            format!("kernel `{kernel}` failed on rank {rank}, block {block}, thread {thread}");
        if let Some((file, line)) = &fault.location {
            message += &format!(", at {file}:{line}");
        }
        if fault.fault.kind() != FaultKind::Reported || text.is_empty() {
            message += &format!(": {}", fault.fault);
        }
        if !text.is_empty() {
            message += &format!(": {text}");
        }
        if let Some(cause) = &cause {
            message += &format!("; {cause}");
        }
        let failed_peer =
            fault.fault.peer().filter(|_| fault.fault.kind() == FaultKind::PeerFailed);

        let is_mismatch = fault.fault.kind() == FaultKind::Reported
            && fault.fault.code() == Some(gin_device::collective::MISMATCH);
        let kind = if is_mismatch { ErrorKind::Mismatch } else { ErrorKind::Kernel };
        let mut error = Self::new(kind, message);
        error.0.culprit = failed_peer.or(cause.as_ref().and_then(Error::culprit));
        error.0.completion = cause.and_then(|cause| cause.0.completion);
        error.0.kernel_fault = Some(fault);
        error
    }

    /// Adds the report of a timeout to a kernel's fault.
    pub fn with_report(mut self, report: Option<HangReport>) -> Self {
        if let (Some(fault), Some(report)) = (&mut self.0.kernel_fault, report) {
            self.0.message += &format!("; {report}");
            fault.report = Some(report);
        }
        self
    }

    /// Puts what was being done before the message.
    pub fn during(mut self, what: impl fmt::Display) -> Self {
        self.0.message = format!("{what}: {}", self.0.message);
        self
    }

    /// Makes `rank` the culprit.
    pub fn blaming(mut self, rank: usize) -> Self {
        self.0.culprit = Some(rank);
        self
    }

    /// Makes the culprit that of `cause`, the first failure in the job. If this error blamed another
    /// rank, the message now says that that rank had only given up after `cause`.
    pub fn traced_to(mut self, cause: &Cause) -> Self {
        if let Some(blamed) = self.0.culprit
            && blamed != cause.culprit
        {
            self.0.message += &format!("; rank {blamed} had given up after this: {}", cause.text);
        }
        self.blaming(cause.culprit)
    }

    /// Records the ranks for which a wait on the host has timed out.
    pub fn awaiting(mut self, ranks: Vec<usize>) -> Self {
        self.0.awaited = ranks;
        self
    }

    /// If this is a timeout: the ranks that it was waiting for, as far as they are known.
    pub fn awaited(&self) -> Vec<usize> {
        // Only a kernel's timeout has a report.
        if let Some(KernelFault { fault, report: Some(report), .. }) = self.kernel_fault() {
            if let Some(peer) = fault.peer() {
                return vec![peer];
            }
            if let Some(signal) = &report.signal {
                return signal.silent.clone();
            }
        }
        self.0.awaited.clone()
    }

    /// Whether it broke off an exchange among the hosts. The other ranks may have finished that, so
    /// this rank can make no further collective call.
    pub fn is_out_of_step(&self) -> bool {
        self.0.is_out_of_step
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&printable(&self.0.message))
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.0.kind)
    }
}

impl std::error::Error for Error {}

/// Escapes control characters as JSON does, except for line breaks and tabs. Messages quote text from
/// host names, variables and peers, which must not be able to send commands to the user's terminal.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() && !matches!(character, '\n' | '\t') {
            shown += &format!("\\u{:04x}", u32::from(character));
        } else {
            shown.push(character);
        }
    }
    shown
}

/// Returns from the function with an error of that [`ErrorKind`] and a formatted message, as in
/// `fail!(InvalidInput, "{name} is empty")`.
#[macro_export]
macro_rules! fail {
    ($kind:ident, $($message:tt)+) => {
        return Err($crate::error::Error::new($crate::error::ErrorKind::$kind, format_args!($($message)+)))
    };
}
pub use fail;

/// The error of a call that has ended because the communicator was aborted.
pub fn aborted() -> Error {
    Error::new(ErrorKind::Aborted, "the communicator was aborted")
}

#[doc(hidden)]
impl From<SetupError> for Error {
    fn from(error: SetupError) -> Self {
        Self::new(ErrorKind::Setup, error)
    }
}

#[doc(hidden)]
impl From<&TransferError> for Error {
    fn from(cause: &TransferError) -> Self {
        let (kind, culprit) = match cause {
            TransferError::Internal(_) => (ErrorKind::Internal, None),
            TransferError::Peer(failure) => (ErrorKind::PeerFailed, Some(failure.cause.culprit)),
            _ => (ErrorKind::Transfer, cause.peer()),
        };
        let mut error = Self::new(kind, cause);
        error.0.culprit = culprit;
        if let TransferError::Completion(completion) = cause {
            error.0.completion = Some(completion.clone());
        }
        error
    }
}

#[doc(hidden)]
impl From<AllgatherError> for Error {
    fn from(error: AllgatherError) -> Self {
        let mut converted = match error {
            AllgatherError::Transfer(cause) => Self::from(&*cause),
            AllgatherError::Aborted => aborted(),
            // All ranks get this at the same point, so they are still in step.
            AllgatherError::TooLong { .. } => return Self::new(ErrorKind::InvalidInput, error),
            AllgatherError::NoClearToSend { ref ranks, .. }
            | AllgatherError::Unfinished { ref ranks, .. } => {
                Self::new(ErrorKind::Timeout, &error).awaiting(ranks.clone())
            }
        };
        converted.0.is_out_of_step = true;
        converted
    }
}
