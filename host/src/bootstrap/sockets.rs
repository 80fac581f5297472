//! Turning a job's root into sockets: the one on which rank 0 listens, and those that connect to it.

use super::deadline::Deadline;
use gin_base::credentials::peer_credentials;
use gin_base::error::{Result, fail};
use gin_base::interface::check_loopback;
use gin_base::job::{Job, Root};
use gin_proxy::SetupError;
use socket2::{Domain, SockAddr, SockRef, Socket, Type};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::time::{Duration, Instant};

/// How long rank 0 tries again if its address is in use. An earlier job may be about to exit.
const BIND_RETRY_TIME: Duration = Duration::from_secs(1);
/// How long one attempt to connect may take.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// How often a host name is looked up again. A scheduler may publish it only once the host is running.
pub const LOOKUP_INTERVAL: Duration = Duration::from_millis(500);

/// One of the addresses at which rank 0 may be.
#[derive(PartialEq)]
pub struct Endpoint {
    address: SockAddr,
    /// The port's place among those of the root.
    pub port_index: usize,
}

/// Rank 0's listening socket, which does not block.
pub struct Listener {
    pub socket: Socket,
    /// The place of its port among those of the root.
    pub port_index: usize,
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

/// Each address of the root with each of its ports, ordered by port. `addresses_of` gets the root's
/// `host` and `everywhere`.
fn endpoints(
    root: &Root,
    addresses_of: impl FnOnce(&str, bool) -> Result<Vec<SocketAddr>>,
) -> Result<Vec<Endpoint>> {
    match root {
        Root::Local(name) => {
            let address = SockAddr::unix(format!("\0{name}")).map_err(SetupError::during(root))?;
            Ok(vec![Endpoint { address, port_index: 0 }])
        }
        Root::Tcp { host, ports, everywhere } => {
            let addresses = addresses_of(host, *everywhere)?;
            let mut endpoints = Vec::new();
            for (port_index, port) in ports.clone().enumerate() {
                for mut address in addresses.iter().copied() {
                    address.set_port(port);
                    endpoints.push(Endpoint { address: address.into(), port_index });
                }
            }
            Ok(endpoints)
        }
    }
}

/// Where a rank looks for rank 0.
pub fn endpoints_to_connect_to(root: &Root) -> Result<Vec<Endpoint>> {
    endpoints(root, |host, _| resolve(host))
}

/// Looks `host` up until it has an address.
fn resolve_with_retries(host: &str, deadline: &Deadline) -> Result<Vec<SocketAddr>> {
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
        let addresses = resolve_with_retries(host, deadline)?;
        // Many hosts resolve their own name to loopback, which is not where other hosts will look.
        let means_loopback =
            host.parse::<IpAddr>().is_ok() || host.eq_ignore_ascii_case("localhost");
        if means_loopback || !addresses[0].ip().is_loopback() {
            return Ok(addresses);
        }
    }
    // The first takes both IPv6 and IPv4. The second is for hosts without IPv6.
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
        socket.connect_timeout(
            &self.address,
            left.clamp(Duration::from_millis(1), CONNECT_TIMEOUT),
        )?;
        // With nobody listening on a local port, a socket can be given that port and reach itself.
        if socket.local_addr()? == self.address {
            return Err(ErrorKind::ConnectionRefused.into());
        }
        check_user(&socket)?;
        Ok(socket)
    }
}

fn start_listening(socket: Socket) -> io::Result<Socket> {
    // All ranks may connect at once. The kernel cuts this backlog down to its limit.
    socket.listen(i32::MAX)?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}

/// Fails if `socket` is a Unix socket whose other end belongs to another user. That protects even a
/// job whose token can be guessed.
pub fn check_user(socket: &Socket) -> io::Result<()> {
    if socket.domain()? == Domain::UNIX
        && peer_credentials(socket)?.uid != rustix::process::geteuid().as_raw()
    {
        return Err(io::Error::other("the other side belongs to another user"));
    }
    Ok(())
}

impl Listener {
    /// Takes the socket that the job has bound already, or else binds the first free port of its root.
    pub fn open(job: &Job, deadline: &Deadline) -> Result<Self> {
        if let Some(listener) = &job.listener {
            let socket = SockRef::from(&**listener).try_clone().and_then(start_listening);
            return Ok(Self {
                socket: socket.map_err(SetupError::during("listening"))?,
                port_index: 0,
            });
        }
        let endpoints = endpoints(&job.root, |host, everywhere| {
            addresses_to_listen_on(host, everywhere, deadline)
        })?;
        let end = deadline.end.min(Instant::now() + BIND_RETRY_TIME);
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
        let mut last_error = ErrorKind::AddrNotAvailable.into();
        for same_port in endpoints.chunk_by(|a, b| a.port_index == b.port_index) {
            for endpoint in same_port {
                match endpoint.listen() {
                    Ok(socket) => return Ok(Self { socket, port_index: endpoint.port_index }),
                    Err(why) => last_error = why,
                }
                // Go on to the next port. Even if this one is free on another address, the other
                // ranks might reach whoever holds it.
                if last_error.kind() == ErrorKind::AddrInUse {
                    break;
                }
            }
        }
        Err(last_error)
    }

    /// Whether other hosts can reach it.
    pub fn faces_the_network(&self) -> bool {
        let address = self.socket.local_addr().ok().and_then(|address| address.as_socket());
        address.is_some_and(|address| !address.ip().is_loopback())
    }
}
