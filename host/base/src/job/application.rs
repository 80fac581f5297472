//! A job whose ranks find each other through an allgather of the application's.

use crate::config::Config;
use crate::error::{Error, Result, fail};
use crate::interface::{self, IpVersions, Reachability};
use crate::job::{
    Digest, Job, Root, Token, check_rank, digest, listen_on_free_port, local_rank_in_env,
};
use crate::logging::init_logging;
use crate::outcome::{self, agree};
use crate::topology::RankLocation;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::fmt::Display;
use std::net::{Ipv4Addr, TcpListener};
use std::sync::Arc;

/// The length of each rank's part of the application's allgather.
const MESSAGE_BYTES: usize = 512;
/// What is left of a message for the text of an error.
const ERROR_BYTES: usize = MESSAGE_BYTES - 8;

impl Job {
    /// Collective: rank `rank` of `world_size`, for an application that has an allgather already,
    /// such as `MPI_Allgather`. Rank 0 picks a free port and a random token, and tells the others.
    /// It listens on loopback if all ranks are on its host, and otherwise on `config`'s interface.
    ///
    /// `allgather(mine, all)` must fill `all` with every rank's `mine`, in rank order. `mine` has
    /// the same length on every rank, and `all` is `world_size` times as long. Every rank calls it
    /// equally often, also if one of them fails, and then all return that error. How long it waits
    /// is up to the application.
    ///
    /// ```
    /// # fn main() -> gin_base::Result<()> {
    /// # use gin_base::{Config, Job};
    /// # let (rank, world_size) = (0, 1);
    /// # let mpi_allgather = |mine: &[u8], all: &mut [u8]| Ok::<_, String>(all.copy_from_slice(mine));
    /// let config = Config::from_env()?;
    /// let job = Job::from_allgather(rank, world_size, &config, mpi_allgather)?;
    /// # Ok(())
    /// # }
    /// ```
    pub fn from_allgather<E: Display>(
        rank: usize,
        world_size: usize,
        config: &Config,
        allgather: impl FnMut(&[u8], &mut [u8]) -> Result<(), E>,
    ) -> Result<Self> {
        // Without a world size there is no buffer to gather into.
        check_rank(("the rank", 0), ("the world size", world_size))?;
        let mut application = Application { world: world_size, allgather };

        let checks = || {
            check_rank(("the rank", rank), ("the world size", world_size))?;
            init_logging(None)?;
            config.check()?;
            local_rank_in_env()
        };
        let (local_rank, ranks) = application.share(checks(), |_| RankInfo {
            version: env!("CARGO_PKG_VERSION").into(),
            rank,
            loopback: loopback_identity(),
            ip_versions: IpVersions::of_this_host(config, &[]),
        })?;
        agree("the version of gin-rt", ranks.iter().map(|info| &info.version))?;
        for (place, info) in ranks.iter().enumerate() {
            if info.rank != place {
                fail!(
                    Mismatch,
                    "the application's allgather has rank {} in the place of rank {place}",
                    info.rank
                );
            }
        }

        // Only rank 0 has anything to say in the second round: its root and the token.
        let opened = if rank == 0 { OpenRoot::new(config, &ranks).map(Some) } else { Ok(None) };
        let (opened, invitations) =
            application.share(opened, |opened| opened.as_ref().map(OpenRoot::invitation))?;
        let Some((root, token)) = &invitations[0] else {
            fail!(Mismatch, "the application's allgather does not begin with rank 0")
        };
        let listener = opened.map(|opened| opened.listener);
        Ok(Self { local_rank, listener, ..Self::new(rank, world_size, root, token)? })
    }
}

/// What each rank tells the others in the first round.
#[derive(Serialize, Deserialize)]
struct RankInfo {
    version: String,
    rank: usize,
    /// See [`loopback_identity`].
    loopback: Digest,
    ip_versions: IpVersions,
}

/// Rank 0's listening socket, and the new job's token.
struct OpenRoot {
    root: Root,
    listener: Arc<TcpListener>,
    token: Token,
}

impl OpenRoot {
    /// Listens on an address that all `ranks` can reach.
    fn new(config: &Config, ranks: &[RankInfo]) -> Result<Self> {
        let address = if ranks.iter().all(|info| info.loopback == ranks[0].loopback) {
            Ipv4Addr::LOCALHOST.into()
        } else {
            let versions = IpVersions::common_to(ranks.iter().map(|info| info.ip_versions));
            interface::address(config, &Reachability { versions, connected: Vec::new() })?
        };
        let (root, listener) = listen_on_free_port(address)?;
        Ok(Self { root, listener, token: Token::random()? })
    }

    /// The root and the token, as text.
    fn invitation(&self) -> (String, String) {
        (self.root.to_string(), self.token.text().to_owned())
    }
}

/// A hash that is equal for processes that reach each other over loopback.
fn loopback_identity() -> Digest {
    let location = RankLocation::of_process();
    let (host, boot_id, namespace) = location.loopback_key();
    digest([host.as_bytes(), boot_id.as_bytes(), &namespace.to_le_bytes()])
}

/// The application's allgather among `world` ranks.
struct Application<F> {
    world: usize,
    allgather: F,
}

impl<E: Display, F: FnMut(&[u8], &mut [u8]) -> Result<(), E>> Application<F> {
    /// Gathers what `message` makes of each rank's `step`, or else the step's error.
    fn share<S, T: Serialize + DeserializeOwned>(
        &mut self,
        step: Result<S>,
        message: impl FnOnce(&S) -> T,
    ) -> Result<(S, Vec<T>)> {
        // The other ranks get a shortened error, and this rank keeps the whole one.
        let outcome = step.as_ref().map_err(shortened);
        let shared = outcome::share(outcome, |value| message(value), |mine| self.gather(mine));
        let messages = shared.map(|(_, messages)| messages);
        Ok((step?, messages?))
    }

    /// Pads `mine` to the fixed length, and returns every rank's padded bytes.
    fn gather(&mut self, mut mine: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        // No message begins with this, so a part that is left unfilled is noticed.
        const UNFILLED: u8 = 0xff;
        mine.resize(MESSAGE_BYTES, 0);
        let mut all = vec![UNFILLED; MESSAGE_BYTES * self.world];
        if let Err(why) = (self.allgather)(&mine, &mut all) {
            fail!(Setup, "the application's allgather failed: {why}");
        }
        let messages: Vec<_> = all.chunks(MESSAGE_BYTES).map(Vec::from).collect();
        if let Some(rank) = messages.iter().position(|message| message[0] == UNFILLED) {
            fail!(Setup, "the application's allgather did not fill in the part of rank {rank}");
        }
        Ok(messages)
    }
}

/// `error` with its text cut to what fits in a message.
fn shortened(error: &Error) -> Error {
    let mut text = error.to_string();
    while text.len() > ERROR_BYTES {
        text.pop();
    }
    Error::new(error.kind(), text)
}
