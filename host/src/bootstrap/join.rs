//! A rank looks for rank 0, which may not be listening yet.

use super::handshake::{Answer, Challenge, MAX_FRAME, Transcript};
use super::message_socket::{Deadline, MessageSocket, await_input};
use super::sockets::{Endpoint, LOOKUP_INTERVAL, endpoints_to_call};
use gin_base::error::{Error, ErrorKind, Result, fail};
use gin_base::job::Job;
use gin_proxy::SetupError;
use gin_proxy::open_files::is_out_of_descriptors;
use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

/// Room for rank 0's reasons, if the job cannot start.
const MAX_ANSWER: usize = 64 << 10;
/// The longest pause between calls, and the head start of each port over the next.
const PAUSE: Duration = Duration::from_millis(200);

/// The attempts to reach rank 0 at one address. They all go on at once, since whatever else has an
/// address may never answer.
struct Call {
    endpoint: Endpoint,
    /// The connection, and the handshake once this rank has said hello.
    open: Option<(MessageSocket, Option<Transcript>)>,
    not_before: Instant,
}

/// Why an attempt ended.
enum Failure {
    /// Nobody is there, or it hung up: to make room, or because that meeting is over.
    Absent(io::Error),
    /// Something answered that is not this job's rank 0.
    Foreign(&'static str),
    Final(Error),
}

impl From<io::Error> for Failure {
    fn from(why: io::Error) -> Self {
        match why.kind() {
            io::ErrorKind::InvalidData => Self::Foreign(NOT_GIN),
            _ if is_out_of_descriptors(&why) => {
                Self::Final(SetupError::during("calling rank 0")(why).into())
            }
            _ => Self::Absent(why),
        }
    }
}

const NOT_GIN: &str = "some other program listens there; set GIN_ROOT to a free port";
const OTHER_TOKEN: &str = "the job that listens there has another token (GIN_TOKEN)";

pub fn join(job: &Job, deadline: &Deadline) -> Result<MessageSocket> {
    let start = Instant::now();
    let mut calls: Vec<Call> = Vec::new();
    let mut next_lookup = start;
    let mut absent = None;
    let mut foreign = None;
    loop {
        // The name may have no address yet, or still that of an earlier host.
        if Instant::now() >= next_lookup {
            match endpoints_to_call(&job.root) {
                Ok(endpoints) => update(&mut calls, endpoints),
                Err(why) if calls.is_empty() => absent = Some(why.to_string()),
                Err(_) => {}
            }
            next_lookup = Instant::now() + LOOKUP_INTERVAL.max(start.elapsed() / 8);
        }
        let one_port = calls.iter().all(|call| call.endpoint.choice == 0);
        for call in &mut calls {
            let pause = match call.advance(job, deadline) {
                Ok(Some(wire)) => return Ok(wire),
                Ok(None) => continue,
                Err(Failure::Final(error)) => return Err(error),
                Err(Failure::Foreign(why)) if one_port => {
                    fail!(Setup, "rank 0 is not at {}: {why}", job.root)
                }
                Err(Failure::Foreign(why)) => {
                    foreign = Some(why.to_owned());
                    PAUSE * 5
                }
                Err(Failure::Absent(why)) => {
                    absent = Some(why.to_string());
                    PAUSE.min(start.elapsed() / 8)
                }
            };
            (call.open, call.not_before) = (None, Instant::now() + pause);
        }
        let open = || calls.iter().filter_map(|call| Some(call.open.as_ref()?.0.as_fd()));
        if let Err(error) = deadline.check() {
            let why = foreign.or(absent.filter(|_| open().next().is_none()));
            let why = why.as_deref().unwrap_or("it does not answer");
            return Err(error.during(format_args!("rank 0 at {} is not there ({why})", job.root)));
        }
        await_input(open());
    }
}

/// Calls `endpoints` from now on. A connection that is open to another goes on.
fn update(calls: &mut Vec<Call>, endpoints: Vec<Endpoint>) {
    calls.retain(|call| call.open.is_some() || endpoints.contains(&call.endpoint));
    for endpoint in endpoints {
        if calls.iter().all(|call| call.endpoint != endpoint) {
            let not_before = Instant::now() + PAUSE * endpoint.choice as u32;
            calls.push(Call { endpoint, open: None, not_before });
        }
    }
}

impl Call {
    /// Returns the connection once rank 0 has admitted this rank.
    fn advance(
        &mut self,
        job: &Job,
        deadline: &Deadline,
    ) -> Result<Option<MessageSocket>, Failure> {
        match &mut self.open {
            None if Instant::now() < self.not_before => {}
            None => self.open = Some((MessageSocket::new(self.endpoint.connect(deadline)?)?, None)),
            Some((wire, said @ None)) => match wire.try_receive::<Challenge>(MAX_FRAME)? {
                None => {}
                Some(challenge) if !challenge.is_ours() => return Err(Failure::Foreign(NOT_GIN)),
                Some(challenge) => {
                    let (hello, transcript) =
                        challenge.answer(job, self.endpoint.choice).map_err(Failure::Final)?;
                    wire.send_now(&hello)?;
                    *said = Some(transcript);
                }
            },
            Some((wire, Some(transcript))) => match wire.try_receive(MAX_ANSWER)? {
                None => {}
                Some(Answer::Member { signature, verdict })
                    if transcript.is_signed_by_root(job, &signature) =>
                {
                    verdict.map_err(|why| Failure::Final(said_by_root(job, why)))?;
                    return Ok(self.open.take().map(|(wire, _)| wire));
                }
                Some(_) => return Err(Failure::Foreign(OTHER_TOKEN)),
            },
        }
        Ok(None)
    }
}

pub fn said_by_root(job: &Job, (kind, why): (ErrorKind, String)) -> Error {
    Error::new(kind, format_args!("rank 0 at {} says: {why}", job.root))
}
