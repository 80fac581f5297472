//! Compares gin-rt's own declarations of the verbs ABI with the installed `<infiniband/verbs.h>`.

use gin_proxy::verbs::sys::*;
use std::io::Write;
use std::mem::offset_of;
use std::process::{Command, Stdio};

/// C expressions, each with the value that the Rust declarations give it.
type Claims = Vec<(String, usize)>;

macro_rules! constants {
    ($($name:ident)*) => {
        vec![$((stringify!($name).to_string(), $name as usize)),*]
    };
}

macro_rules! sizes {
    ($($name:ident)*) => {
        vec![$((format!("sizeof(struct {})", stringify!($name)), size_of::<$name>())),*]
    };
}

macro_rules! offsets {
    ($($name:ident { $($($field:ident).+),* })*) => {
        vec![$($((
            format!("offsetof(struct {}, {})", stringify!($name), stringify!($($field).+)),
            offset_of!($name, $($field).+),
        )),*),*]
    };
}

fn claims() -> Claims {
    let constants: Claims = constants! {
        IBV_ACCESS_LOCAL_WRITE IBV_ACCESS_REMOTE_WRITE IBV_ACCESS_REMOTE_READ
        IBV_ACCESS_REMOTE_ATOMIC IBV_ACCESS_RELAXED_ORDERING IBV_ATOMIC_NONE IBV_GID_TYPE_ROCE_V2
        IBV_LINK_LAYER_ETHERNET IBV_PORT_ACTIVE IBV_QPF_GRH_REQUIRED IBV_EVENT_CQ_ERR
        IBV_EVENT_QP_FATAL IBV_EVENT_QP_REQ_ERR IBV_EVENT_QP_ACCESS_ERR IBV_EVENT_DEVICE_FATAL
        IBV_EVENT_PORT_ACTIVE IBV_EVENT_PORT_ERR IBV_EVENT_GID_CHANGE IBV_QPT_RC IBV_QPT_UD
        IBV_QPS_RESET IBV_QPS_INIT IBV_QPS_RTR IBV_QPS_RTS IBV_QPS_ERR IBV_QP_STATE
        IBV_QP_ACCESS_FLAGS IBV_QP_PKEY_INDEX IBV_QP_PORT IBV_QP_QKEY IBV_QP_AV IBV_QP_PATH_MTU
        IBV_QP_TIMEOUT IBV_QP_RETRY_CNT IBV_QP_RNR_RETRY IBV_QP_RQ_PSN IBV_QP_MAX_QP_RD_ATOMIC
        IBV_QP_MIN_RNR_TIMER IBV_QP_SQ_PSN IBV_QP_MAX_DEST_RD_ATOMIC IBV_QP_DEST_QPN
        IBV_WR_RDMA_WRITE IBV_WR_SEND IBV_WR_RDMA_READ IBV_WR_ATOMIC_FETCH_AND_ADD IBV_SEND_FENCE
        IBV_SEND_SIGNALED IBV_SEND_INLINE IBV_WC_SUCCESS
    };
    // The other structs are declared only as far as gin-rt reads them.
    let sizes: Claims = sizes! {
        ibv_context_ops ibv_mr ibv_device_attr ibv_gid_entry ibv_global_route ibv_ah_attr ibv_qp_cap
        ibv_qp_init_attr ibv_qp_attr ibv_sge ibv_recv_wr ibv_send_wr ibv_wc ibv_async_event
    };
    let offsets: Claims = offsets! {
        ibv_context { device, ops, cmd_fd, async_fd }
        ibv_context_ops { poll_cq, req_notify_cq, post_send, post_recv }
        ibv_cq { context }
        ibv_comp_channel { context, fd }
        ibv_qp { context, qp_context, pd, send_cq, recv_cq, srq, handle, qp_num }
        ibv_mr { context, pd, addr, length, handle, lkey, rkey }
        ibv_device_attr { fw_ver, node_guid, sys_image_guid, max_mr_size, page_size_cap, vendor_id,
            vendor_part_id, hw_ver, max_qp, max_qp_wr, device_cap_flags, max_sge, max_sge_rd,
            max_cq, max_cqe, max_mr, max_pd, max_qp_rd_atom, max_ee_rd_atom, max_res_rd_atom,
            max_qp_init_rd_atom, max_ee_init_rd_atom, atomic_cap, max_pkeys, local_ca_ack_delay,
            phys_port_cnt }
        ibv_port_attr { state, max_mtu, active_mtu, gid_tbl_len, port_cap_flags, max_msg_sz,
            bad_pkey_cntr, qkey_viol_cntr, pkey_tbl_len, lid, sm_lid, lmc, max_vl_num, sm_sl,
            subnet_timeout, init_type_reply, active_width, active_speed, phys_state, link_layer,
            flags, port_cap_flags2 }
        ibv_gid_entry { gid, gid_index, port_num, gid_type, ndev_ifindex }
        ibv_global_route { dgid, flow_label, sgid_index, hop_limit, traffic_class }
        ibv_ah_attr { grh, dlid, sl, src_path_bits, static_rate, is_global, port_num }
        ibv_qp_cap { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data }
        ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all }
        ibv_qp_attr { qp_state, cur_qp_state, path_mtu, path_mig_state, qkey, rq_psn, sq_psn,
            dest_qp_num, qp_access_flags, cap, ah_attr, alt_ah_attr, pkey_index, alt_pkey_index,
            en_sqd_async_notify, sq_draining, max_rd_atomic, max_dest_rd_atomic, min_rnr_timer,
            port_num, timeout, retry_cnt, rnr_retry, alt_port_num, alt_timeout, rate_limit }
        ibv_sge { addr, length, lkey }
        ibv_recv_wr { wr_id, next, sg_list, num_sge }
        ibv_send_wr { wr_id, next, sg_list, num_sge, opcode, send_flags, imm_data, wr,
            wr.rdma.remote_addr, wr.rdma.rkey, wr.atomic.remote_addr, wr.atomic.compare_add,
            wr.atomic.swap, wr.atomic.rkey, wr.ud.ah, wr.ud.remote_qpn, wr.ud.remote_qkey }
        ibv_wc { wr_id, status, opcode, vendor_err, byte_len, imm_data, qp_num, src_qp, wc_flags,
            pkey_index, slid, sl, dlid_path_bits }
        ibv_async_event { element, event_type, element.cq, element.qp, element.port_num }
    };
    [constants, sizes, offsets].concat()
}

#[test]
#[ignore = "needs libibverbs-dev: tests/run verbs"]
fn the_declared_abi_is_that_of_the_installed_header() {
    let mut source = String::from("#include <infiniband/verbs.h>\n#include <stddef.h>\n");
    for (expression, value) in claims() {
        source += &format!("_Static_assert({expression} == {value}, \"{expression}\");\n");
    }
    let mut compiler = Command::new("cc")
        .args(["-fsyntax-only", "-x", "c", "-"])
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    let output = compiler.wait_with_output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
