//! Creates queue pairs, and takes them through their states.

use super::completion_queue::CompletionQueue;
use super::handle::{Handle, check};
use super::library::Library;
use super::nic::Nic;
use super::options::Options;
use super::sys;
use crate::error::{LinkLayer, SetupError};
use serde::{Deserialize, Serialize};
use std::hash::{BuildHasher, RandomState};
use std::net::Ipv6Addr;
use std::sync::OnceLock;
use std::{io, ptr};

/// The longest inline payload. Values are sent inline, so that the NIC need not fetch them.
pub const INLINE_BYTES: u32 = 8;
/// The Q_Key of all datagrams. A key with its top bit set would need privileges.
pub const DATAGRAM_KEY: u32 = 0x6769_6e01;

/// The address and limits of a queue pair, which the other end needs in order to connect.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Endpoint {
    /// The NIC's index within its rank, which selects the rkey of a region.
    pub nic: u8,
    pub gid: Ipv6Addr,
    pub max_message: u32,
    link_layer: LinkLayer,
    lid: u16,
    needs_grh: bool,
    mtu: u32,
    /// The queue pair number.
    pub number: u32,
    first_psn: u32,
    /// How many reads and atomics it can serve at once.
    responder_depth: u8,
}

impl Endpoint {
    /// The address vector from this endpoint, which is on `nic`, to `remote`.
    pub fn address_of(&self, remote: &Self, nic: &Nic, options: &Options) -> sys::ibv_ah_attr {
        let other_subnet = self.gid.octets()[..8] != remote.gid.octets()[..8];
        let global = self.link_layer == LinkLayer::Roce
            || self.needs_grh
            || remote.needs_grh
            || other_subnet;
        sys::ibv_ah_attr {
            grh: sys::ibv_global_route {
                dgid: sys::ibv_gid { raw: remote.gid.octets() },
                sgid_index: nic.gid_index(),
                hop_limit: u8::MAX,
                traffic_class: options.traffic_class,
                ..Default::default()
            },
            dlid: remote.lid,
            sl: options.service_level,
            is_global: global.into(),
            port_num: nic.port.number,
            ..Default::default()
        }
    }
}

/// Owns an `ibv_qp`. Its creator keeps the NIC and the completion queue alive for longer.
pub struct QueuePair {
    pub handle: Handle<sys::ibv_qp>,
    pub local: Endpoint,
    remote: OnceLock<Endpoint>,
    /// The provider's function, looked up once.
    post_send: sys::PostSend,
    library: &'static Library,
}

impl QueuePair {
    fn new(
        nic: &Nic,
        completions: &CompletionQueue,
        qp_type: u32,
        depth: u32,
        receives: u32,
    ) -> Result<Self, SetupError> {
        let mut init = sys::ibv_qp_init_attr {
            send_cq: completions.handle.get(),
            recv_cq: completions.handle.get(),
            cap: sys::ibv_qp_cap {
                max_send_wr: depth,
                max_recv_wr: receives,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: INLINE_BYTES,
            },
            qp_type,
            ..Default::default()
        };
        // SAFETY: a live domain and completion queue, and the verbs are counterparts.
        let handle = unsafe {
            Handle::new(
                (nic.library.ibv_create_qp)(nic.domain.get(), &mut init),
                nic.library.ibv_destroy_qp,
            )
        };
        let handle = handle
            .map_err(SetupError::during(format_args!("ibv_create_qp of depth {depth} on {nic}")))?;
        // SAFETY: a live queue pair.
        let number = unsafe { (*handle.get()).qp_num };
        let local = Endpoint {
            nic: nic.index,
            gid: nic.gid.address,
            max_message: nic.port_limits.max_msg_sz,
            link_layer: nic.port.link_layer,
            lid: nic.port_limits.lid,
            needs_grh: nic.port_limits.flags & sys::IBV_QPF_GRH_REQUIRED != 0,
            mtu: nic.port_limits.active_mtu,
            number,
            // Random, so that late packets of an earlier connection with this number do not fit.
            first_psn: RandomState::new().hash_one(number) as u32 & 0xff_ffff,
            responder_depth: nic.device_limits.max_qp_rd_atom.clamp(1, 128) as u8,
        };
        let post_send = nic.library.post_send.unwrap_or(nic.provider().post_send);
        Ok(Self { handle, local, remote: OnceLock::new(), post_send, library: nic.library })
    }

    /// Creates a UD queue pair. It needs `restart_datagrams` before it is used.
    pub fn for_datagrams(
        nic: &Nic,
        completions: &CompletionQueue,
        sends: u32,
        receives: u32,
    ) -> Result<Self, SetupError> {
        Self::new(nic, completions, sys::IBV_QPT_UD, sends, receives)
    }

    /// Takes a UD queue pair from any state to ready-to-send, and drops all its requests.
    pub fn restart_datagrams(&self, nic: &Nic) -> Result<(), SetupError> {
        let attributes = sys::ibv_qp_attr {
            port_num: nic.port.number,
            pkey_index: nic.partition_index,
            qkey: DATAGRAM_KEY,
            ..Default::default()
        };
        let steps = [
            (sys::IBV_QPS_RESET, 0),
            (sys::IBV_QPS_INIT, sys::IBV_QP_PKEY_INDEX | sys::IBV_QP_PORT | sys::IBV_QP_QKEY),
            (sys::IBV_QPS_RTR, 0),
            (sys::IBV_QPS_RTS, sys::IBV_QP_SQ_PSN),
        ];
        for (state, mask) in steps {
            let code = self.modify(state, attributes, mask);
            check(code, format_args!("ibv_modify_qp to state {state} for datagrams on {nic}"))?;
        }
        Ok(())
    }

    /// Creates an RC queue pair in the INIT state.
    pub fn reliable(
        nic: &Nic,
        completions: &CompletionQueue,
        depth: u32,
    ) -> Result<Self, SetupError> {
        let pair = Self::new(nic, completions, sys::IBV_QPT_RC, depth, 1)?;
        let access = sys::IBV_ACCESS_REMOTE_WRITE
            | sys::IBV_ACCESS_REMOTE_READ
            | sys::IBV_ACCESS_REMOTE_ATOMIC;
        let attributes = sys::ibv_qp_attr {
            port_num: nic.port.number,
            pkey_index: nic.partition_index,
            qp_access_flags: access,
            ..Default::default()
        };
        let mask = sys::IBV_QP_PKEY_INDEX | sys::IBV_QP_PORT | sys::IBV_QP_ACCESS_FLAGS;
        check(
            pair.modify(sys::IBV_QPS_INIT, attributes, mask),
            format_args!("ibv_modify_qp to INIT on {nic}"),
        )?;
        Ok(pair)
    }

    /// The other end, or this end until the queue pair is connected.
    #[inline]
    pub fn remote(&self) -> &Endpoint {
        self.remote.get().unwrap_or(&self.local)
    }

    /// Takes an RC queue pair to ready-to-send. On RoCE, each of the `tries` waits up to a second
    /// for the peer's MAC address.
    pub fn connect(
        &self,
        nic: &Nic,
        remote: Endpoint,
        options: &Options,
        tries: u32,
    ) -> Result<(), SetupError> {
        let local = self.local;
        if remote.link_layer != local.link_layer {
            let ours = local.link_layer;
            let theirs = remote.link_layer;
            let variable = options.sources.devices;
            return Err(SetupError(format!(
                "{nic} is {ours} and the peer's port is {theirs}; choose ports with {variable}"
            )));
        }
        self.remote.get_or_init(|| remote);
        let receiving = sys::ibv_qp_attr {
            path_mtu: local.mtu.min(remote.mtu),
            dest_qp_num: remote.number,
            rq_psn: remote.first_psn,
            max_dest_rd_atomic: local.responder_depth,
            min_rnr_timer: 12,
            ah_attr: local.address_of(&remote, nic, options),
            ..Default::default()
        };
        let mask = sys::IBV_QP_AV
            | sys::IBV_QP_PATH_MTU
            | sys::IBV_QP_DEST_QPN
            | sys::IBV_QP_RQ_PSN
            | sys::IBV_QP_MAX_DEST_RD_ATOMIC
            | sys::IBV_QP_MIN_RNR_TIMER;
        let route = format!("on {nic} from GID {} to {}", local.gid, remote.gid);
        let timed_out = rustix::io::Errno::TIMEDOUT.raw_os_error();
        let mut code = timed_out;
        for _ in 0..tries {
            code = self.modify(sys::IBV_QPS_RTR, receiving, mask);
            if code.abs() != timed_out {
                break;
            }
        }
        check(code, format_args!("ibv_modify_qp to RTR {route}"))?;

        let sending = sys::ibv_qp_attr {
            sq_psn: local.first_psn,
            timeout: options.ack_timeout,
            retry_cnt: options.retries,
            // More than the peer can serve would be refused as an invalid request.
            max_rd_atomic: nic
                .device_limits
                .max_qp_init_rd_atom
                .clamp(1, remote.responder_depth.max(1).into()) as u8,
            ..Default::default()
        };
        let mask = sys::IBV_QP_SQ_PSN
            | sys::IBV_QP_TIMEOUT
            | sys::IBV_QP_RETRY_CNT
            | sys::IBV_QP_RNR_RETRY
            | sys::IBV_QP_MAX_QP_RD_ATOMIC;
        check(
            self.modify(sys::IBV_QPS_RTS, sending, mask),
            format_args!("ibv_modify_qp to RTS {route}"),
        )
    }

    /// Moves the queue pair to the error state. That flushes its requests and refuses the peer's,
    /// so the NIC touches no more memory for it.
    pub fn stop(&self) -> Result<(), SetupError> {
        check(self.modify(sys::IBV_QPS_ERR, Default::default(), 0), "stopping a queue pair")
    }

    /// Calls `ibv_post_send`. An error has the request that was refused, or null. The provider
    /// copies the requests and their inline data before it returns.
    ///
    /// # Safety
    /// `first` starts a valid chain. The memory that it names lives until it completes or the queue
    /// pair is stopped.
    #[inline]
    pub unsafe fn post(
        &self,
        first: *mut sys::ibv_send_wr,
    ) -> Result<(), (*mut sys::ibv_send_wr, io::Error)> {
        let pair = self.handle.get();
        let mut refused = ptr::null_mut();
        // SAFETY: a live queue pair, and the caller's contract.
        let code = unsafe { (self.post_send)(pair, first, &mut refused) };
        if code == 0 { Ok(()) } else { Err((refused, io::Error::from_raw_os_error(code.abs()))) }
    }

    fn modify(&self, qp_state: u32, attributes: sys::ibv_qp_attr, mask: i32) -> i32 {
        let mut attributes = sys::ibv_qp_attr { qp_state, ..attributes };
        // SAFETY: a live queue pair, and initialised attributes.
        unsafe {
            (self.library.ibv_modify_qp)(
                self.handle.get(),
                &mut attributes,
                mask | sys::IBV_QP_STATE,
            )
        }
    }
}
