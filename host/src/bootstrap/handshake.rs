//! The handshake in which rank 0 and another rank prove to each other that they know the job's token,
//! without sending it.
//!
//! 1. Rank 0 sends a [`Challenge`] with a random nonce.
//! 2. The rank sends a [`Hello`]: who it is, a nonce of its own, and an HMAC of all that so far.
//! 3. Rank 0 sends an [`Answer`] with its own HMAC of the same [`Transcript`].
//!
//! Rank 0 speaks first, so a rank that reaches some other service says nothing to it. These messages
//! have the same layout in every release, so that ranks of different releases can be told so.

use super::reply::RootError;
use gin_base::error::Result;
use gin_base::job::{Digest, Job, digest, random_bytes};
use serde::{Deserialize, Serialize};

/// The longest `Challenge` or `Hello`.
pub const MAX_FRAME: usize = 256;
const MAGIC: [u8; 6] = *b"gin-rt";

/// Rank 0's first message to whoever connects.
#[derive(Serialize, Deserialize)]
pub struct Challenge {
    magic: [u8; 6],
    nonce: [u8; 16],
}

/// Who a rank says it is.
#[derive(Serialize, Deserialize)]
pub struct Claim {
    pub version: String,
    pub world: usize,
    pub rank: usize,
    /// The random number of its `Job`, which tells it from another process that claims the rank.
    pub instance: [u8; 16],
    nonce: [u8; 16],
}

/// A rank's answer to the [`Challenge`].
#[derive(Serialize, Deserialize)]
pub struct Hello {
    pub claim: Claim,
    signature: Digest,
}

/// Rank 0's answer to a [`Hello`].
#[derive(Serialize, Deserialize)]
pub enum Answer {
    /// The signature was wrong.
    OtherToken,
    /// The signature was right. `verdict` says whether the rank is admitted.
    Authenticated { signature: Digest, verdict: Result<(), RootError> },
}

/// A hash of all that one handshake has said. Each side signs it together with its own role, so that
/// neither side's signature can be sent back as the other's.
pub struct Transcript(Digest);

impl Challenge {
    pub fn new() -> Result<Self> {
        Ok(Self { magic: MAGIC, nonce: random_bytes()? })
    }

    /// Whether it comes from gin-rt at all.
    pub fn is_ours(&self) -> bool {
        self.magic == MAGIC
    }

    /// `port_index` is the port's place among those of the root. It is signed too, so that whoever
    /// holds one of the other ports cannot relay a handshake to rank 0.
    fn transcript(&self, port_index: usize, claim: &Claim) -> Transcript {
        let numbers =
            [port_index, claim.world, claim.rank].map(|number| (number as u64).to_le_bytes());
        let version = claim.version.as_bytes();
        let numbers = numbers.as_flattened();
        Transcript(digest([&self.nonce, &claim.nonce, &claim.instance, version, numbers]))
    }

    /// On a joining rank: its hello, and the transcript against which to check rank 0's answer.
    pub fn answer(&self, job: &Job, port_index: usize) -> Result<(Hello, Transcript)> {
        let claim = Claim {
            version: env!("CARGO_PKG_VERSION").into(),
            world: job.world,
            rank: job.rank,
            instance: job.instance,
            nonce: random_bytes()?,
        };
        let transcript = self.transcript(port_index, &claim);
        Ok((Hello { claim, signature: job.token.sign(&transcript.with_role(b"rank")) }, transcript))
    }

    /// On rank 0: its own signature, if that of `hello` is right.
    pub fn verify_and_sign(&self, job: &Job, port_index: usize, hello: &Hello) -> Option<Digest> {
        let transcript = self.transcript(port_index, &hello.claim);
        let is_right = job.token.verify(&transcript.with_role(b"rank"), &hello.signature);
        is_right.then(|| job.token.sign(&transcript.with_role(b"root")))
    }
}

impl Transcript {
    fn with_role(&self, role: &[u8]) -> Digest {
        digest([role, &self.0])
    }

    pub fn is_signed_by_root(&self, job: &Job, signature: &Digest) -> bool {
        job.token.verify(&self.with_role(b"root"), signature)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signature_holds_for_one_side_of_one_handshake_on_one_port() {
        let jobs = Job::local_processes(2).unwrap();
        let challenge = Challenge::new().unwrap();
        let (mut hello, transcript) = challenge.answer(&jobs[1], 0).unwrap();
        let signature = challenge.verify_and_sign(&jobs[0], 0, &hello).unwrap();
        assert!(transcript.is_signed_by_root(&jobs[1], &signature));

        assert!(!transcript.is_signed_by_root(&jobs[1], &hello.signature));
        assert!(!challenge.answer(&jobs[1], 0).unwrap().1.is_signed_by_root(&jobs[1], &signature));
        assert!(Challenge::new().unwrap().verify_and_sign(&jobs[0], 0, &hello).is_none());
        assert!(challenge.verify_and_sign(&jobs[0], 1, &hello).is_none());
        hello.claim.rank = 2;
        assert!(challenge.verify_and_sign(&jobs[0], 0, &hello).is_none());
    }
}
