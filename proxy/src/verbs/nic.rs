//! Lists the host's RDMA ports, and opens those that this rank uses.

use super::handle::{Handle, check};
use super::library::Library;
use super::options::Options;
use super::select::{self, Gid, Port};
use super::sys;
use crate::error::{LinkLayer, SetupError};
use std::ffi::CStr;
use std::fmt;
use std::io;
use std::net::Ipv6Addr;
use std::sync::Arc;

/// An open port of an RDMA device, with its protection domain and the chosen GID and partition.
pub struct Nic {
    pub library: &'static Library,
    pub domain: Handle<sys::ibv_pd>,
    pub context: Arc<Handle<sys::ibv_context>>,
    /// Its position among this rank's NICs.
    pub index: u8,
    /// Whether it is only there to fail over to. No context starts on it.
    pub is_standby: bool,
    pub port: Port,
    pub gid: Gid,
    pub partition_index: u16,
    pub device_limits: sys::ibv_device_attr,
    pub port_limits: sys::ibv_port_attr,
}

impl Nic {
    /// The data-path functions of the device's provider.
    pub fn provider(&self) -> &sys::ibv_context_ops {
        // SAFETY: the device stays open for as long as `self`, and its table never changes.
        unsafe { &(*self.context.get()).ops }
    }

    /// The current index of its GID. An address that is removed and restored can get another index.
    pub fn gid_index(&self) -> u8 {
        let is_ours = |&index: &u8| {
            gid_at(self.library, &self.context, &self.port, index)
                == Some(Gid { index, ..self.gid })
        };
        if is_ours(&self.gid.index) {
            return self.gid.index;
        }
        gid_indices(&self.port_limits).find(is_ours).unwrap_or(self.gid.index)
    }
}

impl fmt::Display for Nic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.port.device, self.port.number)
    }
}

/// A port of an open device, which may or may not be selected.
struct Candidate {
    library: &'static Library,
    context: Arc<Handle<sys::ibv_context>>,
    port: Port,
    device_limits: sys::ibv_device_attr,
    port_limits: sys::ibv_port_attr,
}

/// Opens the ports for this rank's contexts, at most one for each context. If that is a single port
/// and failover is on, a standby follows it.
pub fn open_selected(options: &Options) -> Result<Vec<Nic>, SetupError> {
    let candidates = all_ports(Library::get()?)?;
    let ports: Vec<_> = candidates.iter().map(|candidate| candidate.port.clone()).collect();
    let usable = select::ports(options.devices.as_deref(), options.sources.devices, &ports)?;
    let share = select::share(usable.clone(), options.locality.as_deref(), options.local_rank);
    let open = |port: &Port, index: usize| {
        let candidate = candidates.iter().find(|candidate| candidate.port == *port)?;
        Some(candidate.open(options, index as u8))
    };
    let mut nics = Vec::new();
    for port in share.iter().take(options.contexts.min(u8::MAX.into())) {
        if let Some(nic) = open(port, nics.len()) {
            nics.push(nic?);
        }
    }
    if nics.len() == 1 && options.failover.is_some() {
        for port in select::standbys(&share, &usable) {
            match open(port, 1) {
                Some(Ok(nic)) => {
                    nics.push(Nic { is_standby: true, ..nic });
                    break;
                }
                Some(Err(why)) => tracing::info!("not a standby: {why}"),
                None => {}
            }
        }
    }
    Ok(nics)
}

/// Opens every usable device, and returns their ports in the natural order of the devices' names.
fn all_ports(library: &'static Library) -> Result<Vec<Candidate>, SetupError> {
    let mut count = 0;
    // SAFETY: `count` is writable.
    let list = unsafe { (library.ibv_get_device_list)(&mut count) };
    if list.is_null() {
        let why = io::Error::last_os_error();
        return Err(SetupError(format!(
            "this host has no RDMA device (ibv_get_device_list: {why})"
        )));
    }
    let mut candidates = Vec::new();
    let mut skipped = String::new();
    for index in 0..count as usize {
        // SAFETY: the list holds `count` devices, and is not freed yet.
        match unsafe { ports_of(library, *list.add(index)) } {
            Ok(ports) => candidates.extend(ports),
            Err(error) => {
                tracing::info!("skipping an RDMA device: {error}");
                skipped += &format!("; {error}");
            }
        }
    }
    // SAFETY: opened devices stay valid without the list.
    unsafe { (library.ibv_free_device_list)(list) };
    if candidates.is_empty() {
        return Err(SetupError(format!("this host has no RDMA device that can be used{skipped}")));
    }
    candidates.sort_by(|a, b| {
        (a.port.device.len(), &a.port.device).cmp(&(b.port.device.len(), &b.port.device))
    });
    Ok(candidates)
}

/// Opens a device, and queries its ports.
///
/// # Safety
/// `device` is from a device list that has not been freed.
unsafe fn ports_of(
    library: &'static Library,
    device: *mut sys::ibv_device,
) -> Result<Vec<Candidate>, SetupError> {
    // SAFETY: the caller's contract. A device's name is a terminated string.
    let name = unsafe { CStr::from_ptr((library.ibv_get_device_name)(device)) }
        .to_string_lossy()
        .into_owned();
    // SAFETY: the caller's contract, and the verbs are counterparts.
    let context =
        unsafe { Handle::new((library.ibv_open_device)(device), library.ibv_close_device) };
    let context =
        Arc::new(context.map_err(SetupError::during(format_args!("ibv_open_device on {name}")))?);
    let mut device_limits = sys::ibv_device_attr::default();
    // SAFETY: an open device, and room for the answer.
    let code = unsafe { (library.ibv_query_device)(context.get(), &mut device_limits) };
    check(code, format_args!("ibv_query_device on {name}"))?;
    if device_limits.atomic_cap == sys::IBV_ATOMIC_NONE {
        return Err(SetupError(format!("{name} has no RDMA atomics, which signals need")));
    }
    let candidate = |number| {
        let mut port_limits = sys::ibv_port_attr::default();
        // SAFETY: an open device. The answer has room for all that the exported function writes.
        let code = unsafe { (library.ibv_query_port)(context.get(), number, &mut port_limits) };
        check(code, format_args!("ibv_query_port on {name}:{number}"))?;
        let ethernet = port_limits.link_layer == sys::IBV_LINK_LAYER_ETHERNET;
        let port = Port {
            device: name.clone(),
            number,
            active: port_limits.state == sys::IBV_PORT_ACTIVE,
            link_layer: if ethernet { LinkLayer::Roce } else { LinkLayer::InfiniBand },
        };
        Ok(Candidate { library, context: context.clone(), port, device_limits, port_limits })
    };
    (1..=device_limits.phys_port_cnt).map(candidate).collect()
}

impl Candidate {
    /// Chooses the port's GID and partition, and allocates its protection domain.
    fn open(&self, options: &Options, index: u8) -> Result<Nic, SetupError> {
        let name = format!("{}:{}", self.port.device, self.port.number);
        let table = self.gid_table();
        let gid = match options.gid_index {
            Some(index) => table.iter().copied().find(|gid| gid.index == index).ok_or_else(|| {
                let choices: Vec<_> =
                    table.iter().map(|gid| format!("{} ({})", gid.index, gid.address)).collect();
                let variable = options.sources.gid_index;
                format!("{variable}: {name} has no GID {index}, only {}", choices.join(", "))
            }),
            None => select::gid(&table)
                .ok_or_else(|| format!("{name} has no GID; give its interface an address")),
        };
        let gid = gid.map_err(SetupError)?;
        let partition_index = select::partition(options.partition, &self.partition_table())
            .map_err(|why| {
                SetupError(format!("{}: {name} has {why}", options.sources.partition))
            })?;
        tracing::info!(
            rank = options.rank,
            "using {name} ({}), GID {} ({}), partition index {partition_index}",
            self.port.link_layer,
            gid.index,
            gid.address
        );
        // SAFETY: an open device, and the verbs are counterparts.
        let domain = unsafe {
            Handle::new(
                (self.library.ibv_alloc_pd)(self.context.get()),
                self.library.ibv_dealloc_pd,
            )
        };
        Ok(Nic {
            library: self.library,
            domain: domain.map_err(SetupError::during(format_args!("ibv_alloc_pd on {name}")))?,
            context: self.context.clone(),
            index,
            is_standby: false,
            port: self.port.clone(),
            gid,
            partition_index,
            device_limits: self.device_limits,
            port_limits: self.port_limits,
        })
    }

    /// The port's partition keys. An entry that cannot be read counts as empty.
    fn partition_table(&self) -> Vec<u16> {
        let query = |index: u16| {
            let mut key = 0;
            // SAFETY: an open device, and room for the answer.
            let code = unsafe {
                (self.library.ibv_query_pkey)(
                    self.context.get(),
                    self.port.number,
                    index.into(),
                    &mut key,
                )
            };
            if code == 0 { u16::from_be(key) } else { 0 }
        };
        (0..self.port_limits.pkey_tbl_len).map(query).collect()
    }

    /// The entries of the port's GID table that are in use.
    fn gid_table(&self) -> Vec<Gid> {
        let query = |index| gid_at(self.library, &self.context, &self.port, index);
        gid_indices(&self.port_limits).filter_map(query).collect()
    }
}

/// The indices of the port's GID table, up to the 256 that a queue pair can name.
fn gid_indices(port: &sys::ibv_port_attr) -> impl Iterator<Item = u8> + use<> {
    (0..=u8::MAX).take(port.gid_tbl_len.max(0) as usize)
}

fn gid_at(
    library: &Library,
    context: &Handle<sys::ibv_context>,
    port: &Port,
    index: u8,
) -> Option<Gid> {
    let mut entry = sys::ibv_gid_entry::default();
    let size = size_of::<sys::ibv_gid_entry>();
    // SAFETY: an open device, and room for the answer. An empty entry gives ENODATA.
    let code = unsafe {
        (library._ibv_query_gid_ex)(
            context.get(),
            port.number.into(),
            index.into(),
            &mut entry,
            0,
            size,
        )
    };
    let address = Ipv6Addr::from(entry.gid.raw);
    let roce_v2 = entry.gid_type == sys::IBV_GID_TYPE_ROCE_V2;
    (code == 0).then_some(Gid { index, address, roce_v2 })
}
