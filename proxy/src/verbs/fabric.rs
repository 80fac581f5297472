//! The transport over InfiniBand and RoCE: a reliable connection for each context and peer.

use super::failover_thread::FailoverThread;
use super::nic::{self, Nic};
use super::options::Options;
use super::region::{Key, Region, RegisteredMemory};
use super::streams::VerbsStreams;
use super::transport::VerbsTransport;
use crate::error::{LinkLayer, SetupError};
use crate::memory::{Allocation, Gpu, Memory};
use crate::transport::{Fabric, Failovers, Offer, Usage, encode};
use std::net::Ipv6Addr;
use std::sync::Arc;

/// A ConnectX takes no more, though under older kernels it reports four times as many.
const MAX_DEPTH: u32 = 8192;

pub struct Verbs {
    /// Context `c` uses NIC `c` modulo the number that are not on standby.
    nics: Vec<Arc<Nic>>,
    failover_thread: Arc<FailoverThread>,
    gpu: Option<Arc<dyn Gpu>>,
}

impl Verbs {
    pub fn new(options: Options, gpu: Option<Arc<dyn Gpu>>) -> Result<Self, SetupError> {
        let nics: Vec<_> = nic::open_selected(&options)?.into_iter().map(Arc::new).collect();
        Ok(Self { failover_thread: Arc::new(FailoverThread::spawn(&nics, &options)?), nics, gpu })
    }

    fn nic_of(&self, context: usize) -> &Arc<Nic> {
        &self.nics[context % self.nics.iter().filter(|nic| !nic.is_standby).count()]
    }

    /// As `open`, with connections to the chosen `peers` only.
    pub(crate) fn open_to(
        &self,
        contexts: &[usize],
        peers: &[bool],
    ) -> Result<(VerbsTransport, Vec<Vec<u8>>), SetupError> {
        let wanted = [peers, &[true]].concat();
        let lanes = wanted.iter().filter(|&&wanted| wanted).count() as u32;
        let deepest = |nic: &Arc<Nic>| {
            let limits = &nic.device_limits;
            (limits.max_qp_wr as u32).min(MAX_DEPTH).min(limits.max_cqe as u32 / lanes)
        };
        let depth =
            self.nics.iter().map(deepest).fold(self.failover_thread.options.queue_depth, u32::min);
        let channels =
            Vec::from_iter(contexts.iter().map(|&context| (context, self.nic_of(context))));
        let transport =
            VerbsTransport::new(&self.failover_thread, &channels, &wanted, depth.max(1))?;
        let addresses = (0..peers.len()).map(|peer| transport.address_for(peer));
        let addresses = addresses.collect::<Result<_, _>>()?;
        Ok((transport, addresses))
    }

    /// Streams on `context`'s NIC for the chosen `peers`, and an address for each peer.
    pub(crate) fn open_streams(
        &self,
        context: usize,
        peers: &[bool],
        carries_data: bool,
    ) -> Result<(VerbsStreams, Vec<Vec<u8>>), SetupError> {
        let channel = (context, self.nic_of(context));
        let streams =
            VerbsStreams::new(&self.failover_thread, &self.nics, channel, peers, carries_data)?;
        let addresses = streams.addresses()?;
        Ok((streams, addresses))
    }

    pub(crate) fn connect_streams(
        &self,
        streams: &mut VerbsStreams,
        addresses: &[Vec<u8>],
    ) -> Result<(), SetupError> {
        streams.connect(addresses)
    }

    /// As `attach`, where some ranks' copies, this one's too, may not be registered.
    pub(crate) fn attach_some(
        &self,
        held: Option<&Arc<RegisteredMemory>>,
        keys: &[Option<&[u8]>],
    ) -> Result<Arc<Region>, SetupError> {
        let decode = |(rank, key): (usize, &Option<&[u8]>)| {
            key.map_or(Ok(Key::default()), postcard::from_bytes)
                .map_err(SetupError::during(format_args!("rank {rank} sent a malformed key")))
        };
        let ranks = keys.iter().enumerate().map(decode).collect::<Result<_, _>>()?;
        Ok(Arc::new(Region { local: held.cloned(), ranks }))
    }
}

// SAFETY: it maps nothing.
unsafe impl Fabric for Verbs {
    type Transport = VerbsTransport;
    type Held = Arc<RegisteredMemory>;

    fn signals_by_cpu(&self) -> bool {
        false
    }

    fn nic(&self, context: usize) -> Option<String> {
        Some(self.nic_of(context).to_string())
    }

    fn failovers(&self) -> Failovers {
        self.failover_thread.counters().report()
    }

    /// Beside the data, so that no flush read is needed, if the GPU keeps the NIC's order.
    fn signal_memory(&self) -> Memory {
        match &self.gpu {
            Some(gpu) if gpu.orders_rdma_writes() => Memory::Device,
            _ => Memory::Host,
        }
    }

    fn open(&self, contexts: &[usize]) -> Result<(VerbsTransport, Vec<Vec<u8>>), SetupError> {
        self.open_to(contexts, &vec![true; self.failover_thread.options.world])
    }

    fn connect(
        &self,
        transport: &mut VerbsTransport,
        addresses: &[Vec<u8>],
    ) -> Result<(), SetupError> {
        transport.connect(addresses)
    }

    fn offer(
        &self,
        allocation: &Arc<Allocation>,
        usage: Usage,
    ) -> Result<Offer<Self::Held>, SetupError> {
        let registered = RegisteredMemory::new(&self.nics, allocation, usage, self.gpu.as_deref())?;
        let key = encode(&registered.key())?;
        let registration = registered.routes();
        Ok(Offer { key, registration, held: Arc::new(registered) })
    }

    fn attach(&self, held: &Self::Held, keys: &[Vec<u8>]) -> Result<Arc<Region>, SetupError> {
        self.attach_some(Some(held), &Vec::from_iter(keys.iter().map(|key| Some(&key[..]))))
    }
}

pub struct OpenPort {
    pub device: String,
    pub number: u8,
    pub gid_index: u8,
    pub gid: Ipv6Addr,
    /// Nothing on InfiniBand.
    pub roce_version: Option<u8>,
}

impl Verbs {
    pub fn open_ports(&self) -> Vec<OpenPort> {
        let ports =
            self.nics.iter().map(|nic| OpenPort {
                device: nic.port.device.clone(),
                number: nic.port.number,
                gid_index: nic.gid.index,
                gid: nic.gid.address,
                roce_version: (nic.port.link_layer == LinkLayer::Roce)
                    .then_some(if nic.gid.roce_v2 { 2 } else { 1 }),
            });
        ports.collect()
    }
}
