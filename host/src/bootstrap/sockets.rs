//! From a job's root to sockets.

use super::message_socket::Deadline;
use crate::bootstrap::credentials::peer_credentials;
use gin_base::error::{Result, fail};
use gin_base::interface::check_loopback;
use gin_base::job::{Job, Root};
use gin_proxy::SetupError;
use socket2::{Domain, SockAddr, SockRef, Socket, Type};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::time::{Duration, Instant};

/// How long rank 0 waits for a process that is on its way out to give up the address.
const HANDOVER: Duration = Duration::from_secs(1);
/// How long one attempt to connect may take.
const CONNECT: Duration = Duration::from_secs(2);
/// How often a host name is looked up again. A scheduler may publish it only once the host is running.
pub const LOOKUP_INTERVAL: Duration = Duration::from_millis(500);

/// One of the addresses at which rank 0 may be.
#[derive(PartialEq)]
pub struct Endpoint {
    address: SockAddr,
    /// The port's place among those of the root.
    pub choice: usize,
}

pub struct Listener {
    pub socket: Socket,
    pub choice: usize,
}

fn resolve(host: &str) -> Result<Vec<SocketAddr>> {
    match (host, 0).to_socket_addrs().map(Vec::from_iter) {
        Ok(addresses) if !addresses.is_empty() => Ok(addresses),
        Ok(_) => fail!(Setup, "rank 0's host `{host}` has no address; set GIN_ROOT to another"),
        Err(why) => {
            fail!(
                Setup,
                "rank 0's host `{host}` cannot be resolved ({why}); set GIN_ROOT to another"
            )
        }
    }
}

/// `hosts` turns the root's host into addresses, and is told whether any of this host's will do.
fn endpoints(
    root: &Root,
    hosts: impl FnOnce(&str, bool) -> Result<Vec<SocketAddr>>,
) -> Result<Vec<Endpoint>> {
    match root {
        Root::Local(name) => {
            let address = SockAddr::unix(format!("\0{name}")).map_err(SetupError::during(root))?;
            Ok(vec![Endpoint { address, choice: 0 }])
        }
        Root::Tcp { host, ports, everywhere } => {
            let hosts = hosts(host, *everywhere)?;
            let mut endpoints = Vec::new();
            for (choice, port) in ports.clone().enumerate() {
                for mut address in hosts.iter().copied() {
                    address.set_port(port);
                    endpoints.push(Endpoint { address: address.into(), choice });
                }
            }
            Ok(endpoints)
        }
    }
}

/// Where a rank looks for rank 0.
pub fn endpoints_to_call(root: &Root) -> Result<Vec<Endpoint>> {
    endpoints(root, |host, _| resolve(host))
}

fn resolve_by(deadline: &Deadline, host: &str) -> Result<Vec<SocketAddr>> {
    loop {
        match resolve(host) {
            Ok(addresses) => return Ok(addresses),
            Err(why) => deadline.check().map_err(|error| error.during(why))?,
        }
        std::thread::sleep(LOOKUP_INTERVAL);
    }
}

/// Fails if `root` is on loopback and that is down, since then nobody will ever connect.
pub fn check_reachable(root: &Root) -> Result<()> {
    let Root::Tcp { host, .. } = root else { return Ok(()) };
    let is_loopback = host.parse().is_ok_and(|address: IpAddr| address.is_loopback());
    if is_loopback || host.eq_ignore_ascii_case("localhost") { check_loopback() } else { Ok(()) }
}

fn addresses_to_listen_on(
    host: &str,
    everywhere: bool,
    deadline: &Deadline,
) -> Result<Vec<SocketAddr>> {
    if !everywhere {
        let addresses = resolve_by(deadline, host)?;
        // Many hosts resolve their own name to loopback, which is not where other hosts will look.
        let means_loopback =
            host.parse::<IpAddr>().is_ok() || host.eq_ignore_ascii_case("localhost");
        if means_loopback || !addresses[0].ip().is_loopback() {
            return Ok(addresses);
        }
    }
    // The first serves both protocols, if the host has IPv6.
    Ok(vec![(Ipv6Addr::UNSPECIFIED, 0).into(), (Ipv4Addr::UNSPECIFIED, 0).into()])
}

impl Endpoint {
    fn listen(&self) -> io::Result<Socket> {
        let socket = Socket::new(self.address.domain(), Type::STREAM, None)?;
        if self.address.domain() == Domain::IPV6 {
            socket.set_only_v6(false)?;
        }
        socket.set_reuse_address(true)?;
        socket.bind(&self.address)?;
        start_listening(socket)
    }

    pub fn connect(&self, deadline: &Deadline) -> io::Result<Socket> {
        let left = deadline.end.saturating_duration_since(Instant::now());
        let socket = Socket::new(self.address.domain(), Type::STREAM, None)?;
        socket.connect_timeout(&self.address, left.clamp(Duration::from_millis(1), CONNECT))?;
        // With nobody listening on a local port, a socket can be given that port and reach itself.
        if socket.local_addr()? == self.address {
            return Err(ErrorKind::ConnectionRefused.into());
        }
        check_user(&socket)?;
        Ok(socket)
    }
}

fn start_listening(socket: Socket) -> io::Result<Socket> {
    // The kernel cuts this down to its limit.
    socket.listen(i32::MAX)?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}

/// A local socket knows its other side's user, which protects even a job whose token can be guessed.
pub fn check_user(socket: &Socket) -> io::Result<()> {
    if socket.domain()? == Domain::UNIX
        && peer_credentials(socket)?.uid != rustix::process::geteuid().as_raw()
    {
        return Err(io::Error::other("the other side belongs to another user"));
    }
    Ok(())
}

impl Listener {
    pub fn open(job: &Job, deadline: &Deadline) -> Result<Self> {
        if let Some(listener) = &job.listener {
            let socket = SockRef::from(&**listener).try_clone().and_then(start_listening);
            return Ok(Self {
                socket: socket.map_err(SetupError::during("listening"))?,
                choice: 0,
            });
        }
        let endpoints = endpoints(&job.root, |host, everywhere| {
            addresses_to_listen_on(host, everywhere, deadline)
        })?;
        let end = deadline.end.min(Instant::now() + HANDOVER);
        loop {
            match Self::on_first_free(&endpoints) {
                Ok(listener) => return Ok(listener),
                Err(why) if why.kind() == ErrorKind::AddrInUse && Instant::now() < end => {
                    std::thread::sleep(Duration::from_millis(10));
                }
                Err(why) => fail!(
                    Setup,
                    "rank 0 cannot listen at {}: {why}; set GIN_ROOT to its host and a free port",
                    job.root
                ),
            }
        }
    }

    fn on_first_free(endpoints: &[Endpoint]) -> io::Result<Self> {
        let mut trouble = ErrorKind::AddrNotAvailable.into();
        for same_port in endpoints.chunk_by(|a, b| a.choice == b.choice) {
            for endpoint in same_port {
                match endpoint.listen() {
                    Ok(socket) => return Ok(Self { socket, choice: endpoint.choice }),
                    Err(why) => trouble = why,
                }
                // The others might reach whoever has it, even if another address has it free.
                if trouble.kind() == ErrorKind::AddrInUse {
                    break;
                }
            }
        }
        Err(trouble)
    }

    /// Whether other hosts can reach it.
    pub fn faces_the_network(&self) -> bool {
        let address = self.socket.local_addr().ok().and_then(|address| address.as_socket());
        address.is_some_and(|address| !address.ip().is_loopback())
    }
}
