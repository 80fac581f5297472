//! Replaces some entries of gin-rt's table of libibverbs functions, to log what is registered and
//! posted, and to inject the faults that Soft-RoCE cannot produce.
//!
//! It also plays the part of the GPU's driver, which gives a NIC the pages behind a GPU address.

use gin_conformance::stand_in::behind;
use gin_proxy::verbs::Library;
use gin_proxy::verbs::sys::*;
use std::ffi::{CStr, c_int, c_void};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

/// How memory is registered with a NIC.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    Host,
    DmaBuf,
    Peermem,
}

/// One attempt to register memory.
#[derive(Clone, Copy, Debug)]
pub struct Registration {
    pub method: Method,
    pub address: u64,
    pub access: u32,
}

/// A work request that was posted.
#[derive(Clone, Copy, Debug)]
pub struct Posted {
    /// The number at the end of its device's name.
    pub nic: u8,
    /// The number of its queue pair.
    pub pair: u32,
    pub opcode: u32,
    pub flags: u32,
    /// The local address.
    pub local: u64,
    /// The remote address.
    pub remote: u64,
}

/// What the spy has seen, and the faults that it is to inject.
#[derive(Default)]
pub struct Log {
    /// The methods of registration that fail.
    pub broken: Vec<Method>,
    pub registrations: Vec<Registration>,
    /// The work requests behind each doorbell.
    pub chains: Vec<Vec<Posted>>,
    /// Whether writes get a remote key that no region has.
    pub corrupts_keys: bool,
    /// A NIC whose datagrams reach nobody, so that no lane fails over to it.
    pub muted: Option<u8>,
    /// The address of the queue pair that was last posted to.
    pub last_queue_pair: usize,
    /// The address of that queue pair's completion queue.
    pub last_completion_queue: usize,
    /// The event that is reported in place of each port error, and the address of its queue.
    pub replacement_event: Option<(u32, usize)>,
    /// How many port errors have been replaced.
    pub replaced_events: usize,
}

impl Log {
    /// Reports `event` in place of each port error. If it concerns a queue, that is the last one used.
    pub fn replace_port_errors_with(&mut self, event: u32) {
        let queue = match event {
            IBV_EVENT_CQ_ERR => self.last_completion_queue,
            _ => self.last_queue_pair,
        };
        self.replacement_event = Some((event, queue));
    }
}

/// Returns the log, and installs the spy on the first call. Tests share it, so they run one at a time.
pub fn log() -> MutexGuard<'static, Log> {
    static LOG: LazyLock<Mutex<Log>> = LazyLock::new(|| {
        install();
        Mutex::default()
    });
    LOG.lock().unwrap_or_else(PoisonError::into_inner)
}

fn install() {
    let replace = |table: &mut Library| {
        table.ibv_reg_mr_iova2 = reg_mr;
        table.ibv_reg_dmabuf_mr = reg_dmabuf_mr;
        table.ibv_get_async_event = get_async_event;
        table.ibv_ack_async_event = ack_async_event;
        table.post_send = Some(post_send);
    };
    // SAFETY: each function forwards to the verb that it replaces, or fails as that verb may.
    unsafe { Library::replace_entries(replace) }.unwrap();
}

fn system() -> &'static Library {
    Library::system().unwrap()
}

/// Logs the attempt. Unless its method is broken, registers the pages that are behind `address`.
unsafe fn register(domain: *mut ibv_pd, len: usize, attempt: Registration) -> *mut ibv_mr {
    let Registration { method, address, access } = attempt;
    log().registrations.push(attempt);
    if log().broken.contains(&method) {
        let errno = if method == Method::DmaBuf { libc::EOPNOTSUPP } else { libc::EFAULT };
        // SAFETY: this thread's own errno.
        unsafe { *libc::__errno_location() = errno };
        return std::ptr::null_mut();
    }
    let pages = behind(address).unwrap_or(address) as *mut c_void;
    // SAFETY: the caller's domain, and the pages behind the address are live.
    unsafe { (system().ibv_reg_mr_iova2)(domain, pages, len, address, access) }
}

unsafe extern "C" fn reg_mr(
    domain: *mut ibv_pd,
    address: *mut c_void,
    len: usize,
    iova: u64,
    access: u32,
) -> *mut ibv_mr {
    assert_eq!(address as u64, iova);
    let method = if behind(iova).is_some() { Method::Peermem } else { Method::Host };
    // SAFETY: the caller's arguments.
    unsafe { register(domain, len, Registration { method, address: iova, access }) }
}

unsafe extern "C" fn reg_dmabuf_mr(
    domain: *mut ibv_pd,
    offset: u64,
    len: usize,
    iova: u64,
    buffer: c_int,
    access: c_int,
) -> *mut ibv_mr {
    // SAFETY: this only asks whether the file descriptor is open.
    let is_open = unsafe { libc::fcntl(buffer, libc::F_GETFD) } >= 0;
    assert!(is_open && offset == iova % 4096 && behind(iova).is_some());
    let attempt = Registration { method: Method::DmaBuf, address: iova, access: access as u32 };
    // SAFETY: the caller's arguments.
    unsafe { register(domain, len, attempt) }
}

/// Acknowledges the real event at once, because the caller may be given a different one.
unsafe extern "C" fn get_async_event(
    context: *mut ibv_context,
    event: *mut ibv_async_event,
) -> c_int {
    // SAFETY: the caller's arguments, and after a success the event is filled in.
    unsafe {
        let code = (system().ibv_get_async_event)(context, event);
        if code != 0 {
            return code;
        }
        (system().ibv_ack_async_event)(event);
        let mut log = log();
        if (*event).event_type == IBV_EVENT_PORT_ERR
            && let Some((event_type, queue)) = log.replacement_event
        {
            (*event).event_type = event_type;
            (*event).element.qp = queue as _;
            log.replaced_events += 1;
        }
        0
    }
}

/// Does nothing, since `get_async_event` has acknowledged the real event.
extern "C" fn ack_async_event(_: *mut ibv_async_event) {}

unsafe extern "C" fn post_send(
    pair: *mut ibv_qp,
    first: *mut ibv_send_wr,
    refused: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the caller passes a live queue pair and a valid chain. The targets of reads, writes and
    // atomics all start with the remote address.
    unsafe {
        let context = (*pair).context;
        let name = CStr::from_ptr((system().ibv_get_device_name)((*context).device));
        let nic = name.to_bytes()["rxe".len()] - b'0';
        let mut chain = Vec::new();
        let mut next = first;
        while let Some(request) = next.as_ref() {
            chain.push(Posted {
                nic,
                pair: (*pair).qp_num,
                opcode: request.opcode,
                flags: request.send_flags,
                local: (*request.sg_list).addr,
                remote: request.wr.rdma.remote_addr,
            });
            next = request.next;
        }

        let mut log = log();
        log.chains.push(chain);
        log.last_queue_pair = pair as usize;
        log.last_completion_queue = (*pair).send_cq as usize;
        if log.corrupts_keys && (*first).opcode == IBV_WR_RDMA_WRITE {
            (*first).wr.rdma.rkey ^= 0x7f00_0000;
        }
        if log.muted == Some(nic) && (*first).opcode == IBV_WR_SEND {
            (*first).wr.ud.remote_qkey ^= 1;
        }
        drop(log);
        ((*context).ops.post_send)(pair, first, refused)
    }
}
