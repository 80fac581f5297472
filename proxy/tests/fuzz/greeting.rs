//! A listener whose first caller says a mutated hello.

use gin_fuzz::Target;
use gin_proxy::Health;
use gin_proxy::tcp::{ConnectLimits, Listener};
use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::time::Duration;

const SOCKETS: usize = 2;

fn call(at: SocketAddr, said: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(at).unwrap();
    // Closing resets it, or a long run would leave the host's ports in TIME_WAIT.
    rustix::net::sockopt::set_socket_linger(&stream, Some(Duration::ZERO)).unwrap();
    stream.write_all(said).unwrap();
    stream
}

#[test]
fn fuzz_tcp_greeting() {
    let target = Target { name: "tcp greeting", cost: 10, max_bytes: 4 << 10, least_percent: 10 };
    target.run(|case| {
        // Rank 0 dials nobody.
        let listener = Listener::bind(Ipv4Addr::LOCALHOST.into(), vec![0, SOCKETS]).unwrap();
        let address = listener.address_for(1).unwrap();
        let (at, secret): (SocketAddr, [u8; 16]) =
            postcard::from_bytes(&postcard::to_stdvec(&address).unwrap()).unwrap();
        let hellos = [0u32, 1].map(|socket| [&secret, bytemuck::bytes_of(&[1, socket])].concat());
        let hello = case.pick(&hellos);
        let said = case.mutate(&hello);
        let mut caller = call(at, &said);
        let _members = hellos.each_ref().map(|hello| call(at, hello));

        let limits = ConnectLimits { timeout: Duration::from_secs(60), health: &Health::default() };
        let sockets = case.measure(|| listener.connect(0, &[None, Some(address)], limits));
        assert_eq!(sockets.unwrap().iter().map(Vec::len).collect::<Vec<_>>(), [0, SOCKETS]);
        if caller.read(&mut [0]).is_ok_and(|count| count == 1) {
            assert!(hellos.iter().any(|hello| said.starts_with(hello)), "{said:?} was let in");
        }
        said.len() >= hello.len() && said.starts_with(&secret)
    });
}
