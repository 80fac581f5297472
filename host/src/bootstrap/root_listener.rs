//! Rank 0's listening socket, which challenges each client to prove that it knows the job's token.
//!
//! Nothing here waits for a client, and what a client can make rank 0 hold or log is bounded.

use super::deadline::Deadline;
use super::handshake::{Answer, Challenge, Claim, Hello, MAX_FRAME};
use super::message_socket::{MessageSocket, poll_briefly};
use super::sockets::{Listener, check_user};
use gin_base::error::Result;
use gin_base::job::{Digest, Job};
use gin_base::logging::warn;
use gin_proxy::accept::{Handshake, PendingConnections};
use socket2::Socket;
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};

/// Rank 0's listener, with the clients that have been challenged and have not answered yet.
pub struct RootListener<'a> {
    job: &'a Job,
    listener: Listener,
    clients: PendingConnections<ChallengedClient>,
    /// How many clients have answered with another token.
    wrong_tokens: usize,
}

/// A client that has proved that it knows the token, and waits for rank 0's [`Answer`].
pub struct Authenticated {
    pub socket: MessageSocket,
    pub claim: Claim,
    /// Rank 0's own proof, which goes in that answer.
    pub signature: Digest,
}

impl<'a> RootListener<'a> {
    pub fn open(job: &'a Job, deadline: &Deadline) -> Result<Self> {
        let listener = Listener::open(job, deadline)?;
        if job.token.is_guessable() && listener.faces_the_network() {
            warn(format_args!(
                "GIN_TOKEN is not set, so anyone who reaches {} can guess this job's token and \
                 join it; give every rank the same secret in GIN_TOKEN",
                job.root
            ));
        }
        Ok(Self { job, listener, clients: PendingConnections::default(), wrong_tokens: 0 })
    }

    /// Waits briefly, and returns the clients that have proved themselves since the last call.
    /// `expected` is the number of ranks that are still missing.
    pub fn poll(&mut self, expected: usize) -> Result<Vec<Authenticated>> {
        let socket = &self.listener.socket;
        poll_briefly(&mut self.clients.poll_fds(socket));
        let mut authenticated = Vec::new();
        for (client, hello) in self.clients.advance(socket, expected, ChallengedClient::new)? {
            match client.challenge.verify_and_sign(self.job, self.listener.port_index, &hello) {
                Some(signature) => {
                    authenticated.push(Authenticated {
                        socket: client.socket,
                        claim: hello.claim,
                        signature,
                    });
                }
                None => self.reject_wrong_token(client),
            }
        }
        Ok(authenticated)
    }

    /// What may explain why a rank has not come, for the end of an error message.
    pub fn remarks(&self) -> String {
        let mut remarks = String::new();
        if self.wrong_tokens > 0 {
            remarks += &format!(" (calls with another GIN_TOKEN: {})", self.wrong_tokens);
        }
        if let Some(why) = self.clients.accept_error() {
            remarks += &format!(" (accept: {why})");
        }
        remarks
    }

    fn reject_wrong_token(&mut self, mut client: ChallengedClient) {
        if self.wrong_tokens == 0 {
            let source = client.source.map_or("this host".into(), |source| source.to_string());
            warn(format_args!(
                "turned away a call from {source} with another token; more are not logged"
            ));
        }
        self.wrong_tokens += 1;
        let _ = client.socket.send_now(&Answer::OtherToken); // It may have gone already.
    }
}

/// A client that has been sent its [`Challenge`], and whose [`Hello`] has not arrived yet.
struct ChallengedClient {
    socket: MessageSocket,
    /// Its address, or `None` on a Unix socket.
    source: Option<IpAddr>,
    challenge: Challenge,
}

impl ChallengedClient {
    fn new(stream: Socket, source: Option<IpAddr>) -> io::Result<Self> {
        check_user(&stream)?;
        let challenge = Challenge::new().map_err(io::Error::other)?;
        let mut socket = MessageSocket::new(stream)?;
        socket.send_now(&challenge)?;
        Ok(Self { socket, source, challenge })
    }
}

impl Handshake for ChallengedClient {
    type Output = Hello;

    fn advance(&mut self) -> io::Result<Option<Hello>> {
        self.socket.try_receive(MAX_FRAME)
    }
}

impl AsFd for ChallengedClient {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
