//! Reads a device's asynchronous events without blocking.

use super::nic::Nic;
use super::sys;
use crate::error::{SetupError, Status};
use std::io::{self, ErrorKind};
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;

/// An asynchronous event that affects lanes. A queue is identified by its address, which is only
/// ever compared.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Event {
    PortUp(u8),
    PortDown(u8),
    GidsChanged,
    DeviceLost,
    CompletionQueueLost(usize),
    PairLost(usize),
    /// A request was at fault, so a new connection would not help.
    PairMisused(usize),
}

/// The file descriptor that becomes readable when the device has an event.
pub fn descriptor(nic: &Nic) -> BorrowedFd<'_> {
    // SAFETY: an open device keeps it open.
    unsafe { BorrowedFd::borrow_raw((*nic.context.get()).async_fd) }
}

pub fn set_nonblocking(nic: &Nic) -> Result<(), SetupError> {
    rustix::io::ioctl_fionbio(descriptor(nic), true)
        .map_err(SetupError::during(format_args!("preparing to read the events of {nic}")))
}

/// Returns the next relevant event of `nic`'s device, with a status that names it.
pub fn next(nic: &Nic) -> Option<(Event, Status)> {
    let device = &nic.port.device;
    loop {
        let mut raw = MaybeUninit::<sys::ibv_async_event>::zeroed();
        // SAFETY: an open device, and room for the event.
        if unsafe { (nic.library.ibv_get_async_event)(nic.context.get(), raw.as_mut_ptr()) } != 0 {
            let why = io::Error::last_os_error();
            let is_gone = !matches!(why.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted);
            let status = || Status::Local(format!("the events of {device} cannot be read: {why}"));
            return is_gone.then(|| (Event::DeviceLost, status()));
        }
        // SAFETY: the event is filled in, and all views of its element are plain bits. It is
        // acknowledged at once, since destroying its queue waits for that.
        let (kind, port, queue) = unsafe {
            let sys::ibv_async_event { element, event_type } = raw.assume_init();
            (nic.library.ibv_ack_async_event)(raw.as_mut_ptr());
            (event_type, element.port_num as u8, element.qp as usize)
        };
        let (event, name) = match kind {
            sys::IBV_EVENT_PORT_ACTIVE => (Event::PortUp(port), "PORT_ACTIVE"),
            sys::IBV_EVENT_PORT_ERR => (Event::PortDown(port), "PORT_ERR"),
            sys::IBV_EVENT_GID_CHANGE => (Event::GidsChanged, "GID_CHANGE"),
            sys::IBV_EVENT_DEVICE_FATAL => (Event::DeviceLost, "DEVICE_FATAL"),
            sys::IBV_EVENT_CQ_ERR => (Event::CompletionQueueLost(queue), "CQ_ERR"),
            sys::IBV_EVENT_QP_FATAL => (Event::PairLost(queue), "QP_FATAL"),
            sys::IBV_EVENT_QP_REQ_ERR => (Event::PairMisused(queue), "QP_REQ_ERR"),
            sys::IBV_EVENT_QP_ACCESS_ERR => (Event::PairMisused(queue), "QP_ACCESS_ERR"),
            other => {
                tracing::debug!("{device} reported event {other}, which changes nothing");
                continue;
            }
        };
        return Some((event, Status::Local(format!("{device} reported IBV_EVENT_{name}"))));
    }
}
