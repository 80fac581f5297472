//! The other ranks' side of the bootstrap: connecting to rank 0, which may not be listening yet.
//!
//! The job's root can stand for several addresses and ports, and some other program may hold one of
//! them and never answer. So a rank tries all of them side by side, until one admits it.

use super::deadline::Deadline;
use super::handshake::{Answer, Challenge, MAX_FRAME, Transcript};
use super::message_socket::{MessageSocket, poll_readable};
use super::reply::error_from_root;
use super::sockets::{Endpoint, LOOKUP_INTERVAL, endpoints_to_connect_to};
use gin_base::error::{Error, Result, fail};
use gin_base::job::Job;
use gin_proxy::SetupError;
use gin_proxy::open_files::is_out_of_descriptors;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

/// The longest [`Answer`], which may hold rank 0's reason why the job cannot start.
const MAX_ANSWER: usize = 64 << 10;
/// The longest pause before connecting again. Each port also starts this much after the one before.
const RETRY_PAUSE: Duration = Duration::from_millis(200);

const NOT_GIN: &str = "some other program listens there; set GIN_ROOT to a free port";
const OTHER_TOKEN: &str = "the job that listens there has another token (GIN_TOKEN)";

/// Returns the connection to rank 0, once that has admitted this rank.
pub fn join(job: &Job, deadline: &Deadline) -> Result<MessageSocket> {
    let start = Instant::now();
    let mut attempts: Vec<Attempt> = Vec::new();
    let mut next_lookup = start;
    // The latest reason of each sort, for the error at the deadline.
    let mut why_absent = None;
    let mut why_foreign = None;
    loop {
        // The host's name may have no address yet, or still have that of an earlier host.
        if Instant::now() >= next_lookup {
            match endpoints_to_connect_to(&job.root) {
                Ok(endpoints) => update_attempts(&mut attempts, endpoints),
                Err(why) if attempts.is_empty() => why_absent = Some(why.to_string()),
                Err(_) => {}
            }
            next_lookup = Instant::now() + LOOKUP_INTERVAL.max(start.elapsed() / 8);
        }

        let has_one_port = attempts.iter().all(|attempt| attempt.endpoint.port_index == 0);
        for attempt in &mut attempts {
            let pause = match attempt.advance(job, deadline) {
                Ok(Some(socket)) => return Ok(socket),
                Ok(None) => continue,
                Err(AttemptError::Fatal(error)) => return Err(error),
                Err(AttemptError::Foreign(why)) if has_one_port => {
                    fail!(Setup, "rank 0 is not at {}: {why}", job.root)
                }
                Err(AttemptError::Foreign(why)) => {
                    why_foreign = Some(why);
                    RETRY_PAUSE * 5
                }
                Err(AttemptError::Absent(why)) => {
                    why_absent = Some(why.to_string());
                    RETRY_PAUSE.min(start.elapsed() / 8)
                }
            };
            attempt.state = State::Paused { until: Instant::now() + pause };
        }

        let open: Vec<_> = attempts.iter().filter_map(Attempt::open_socket).collect();
        if let Err(error) = deadline.check() {
            let why_absent = why_absent.as_deref().filter(|_| open.is_empty());
            let why = why_foreign.or(why_absent).unwrap_or("it does not answer");
            return Err(error.during(format_args!("rank 0 at {} is not there ({why})", job.root)));
        }
        poll_readable(open);
    }
}

/// Makes `endpoints` the ones to try from now on. A connection that is open to another one goes on.
fn update_attempts(attempts: &mut Vec<Attempt>, endpoints: Vec<Endpoint>) {
    attempts
        .retain(|attempt| attempt.open_socket().is_some() || endpoints.contains(&attempt.endpoint));
    for endpoint in endpoints {
        if attempts.iter().all(|attempt| attempt.endpoint != endpoint) {
            let until = Instant::now() + RETRY_PAUSE * endpoint.port_index as u32;
            attempts.push(Attempt { endpoint, state: State::Paused { until } });
        }
    }
}

/// The repeated attempt to reach rank 0 at one address and port.
struct Attempt {
    endpoint: Endpoint,
    state: State,
}

/// How far an [`Attempt`] has got in the handshake.
enum State {
    Paused { until: Instant },
    AwaitingChallenge(MessageSocket),
    AwaitingAnswer(MessageSocket, Transcript),
}

/// Why one connection of an [`Attempt`] has ended.
enum AttemptError {
    /// Nobody listens there. Or rank 0 has hung up, to make room or because its bootstrap is over.
    Absent(io::Error),
    /// Something has answered that is not this job's rank 0.
    Foreign(&'static str),
    /// There is no point in trying again.
    Fatal(Error),
}

impl From<io::Error> for AttemptError {
    fn from(why: io::Error) -> Self {
        if why.kind() == io::ErrorKind::InvalidData {
            Self::Foreign(NOT_GIN)
        } else if is_out_of_descriptors(&why) {
            Self::Fatal(SetupError::during("calling rank 0")(why).into())
        } else {
            Self::Absent(why)
        }
    }
}

impl Attempt {
    fn open_socket(&self) -> Option<BorrowedFd<'_>> {
        match &self.state {
            State::Paused { .. } => None,
            State::AwaitingChallenge(socket) | State::AwaitingAnswer(socket, _) => {
                Some(socket.as_fd())
            }
        }
    }

    /// Takes the next step, if it can. Returns the connection once rank 0 has admitted this rank.
    fn advance(
        &mut self,
        job: &Job,
        deadline: &Deadline,
    ) -> Result<Option<MessageSocket>, AttemptError> {
        let now = Instant::now();
        self.state = match std::mem::replace(&mut self.state, State::Paused { until: now }) {
            State::Paused { until } if now < until => State::Paused { until },
            State::Paused { .. } => {
                State::AwaitingChallenge(MessageSocket::new(self.endpoint.connect(deadline)?)?)
            }
            State::AwaitingChallenge(mut socket) => {
                match socket.try_receive::<Challenge>(MAX_FRAME)? {
                    None => State::AwaitingChallenge(socket),
                    Some(challenge) if !challenge.is_ours() => {
                        return Err(AttemptError::Foreign(NOT_GIN));
                    }
                    Some(challenge) => {
                        let answered = challenge.answer(job, self.endpoint.port_index);
                        let (hello, transcript) = answered.map_err(AttemptError::Fatal)?;
                        socket.send_now(&hello)?;
                        State::AwaitingAnswer(socket, transcript)
                    }
                }
            }
            State::AwaitingAnswer(mut socket, transcript) => {
                match socket.try_receive(MAX_ANSWER)? {
                    None => State::AwaitingAnswer(socket, transcript),
                    Some(Answer::Authenticated { signature, verdict })
                        if transcript.is_signed_by_root(job, &signature) =>
                    {
                        verdict.map_err(|why| AttemptError::Fatal(error_from_root(job, why)))?;
                        return Ok(Some(socket));
                    }
                    Some(_) => return Err(AttemptError::Foreign(OTHER_TOKEN)),
                }
            }
        };
        Ok(None)
    }
}
