//! What the members of a team settle before they make a plan's memory.

use crate::plan;
use gin_host::{Backend, Communicator, Memory, Result, Team, Transport};
use serde::{Deserialize, Serialize};

/// The limits of a plan, which are the same on every member.
pub struct TeamLimits {
    /// The most blocks in a launch.
    pub blocks: usize,
    /// Whether all members reach each other on the direct path.
    pub is_direct: bool,
    /// Whether a launch is one thread on the CPU.
    pub is_single_thread: bool,
    /// The place for mailboxes, which is the same on every rank of the communicator.
    pub memory: Memory,
}

/// What a member tells the others.
#[derive(Serialize, Deserialize)]
struct MemberLimits {
    blocks: usize,
    /// Whether the application has chosen that number, which the defaults then do not limit.
    is_chosen: bool,
    /// Whether it reaches every other member on the direct path.
    is_direct: bool,
}

impl TeamLimits {
    /// Collective. This rank allows `own_blocks`, because of the option `sms` if it `is_chosen`. `most_by_default`
    /// is for a team on the direct path, and for any other.
    pub fn agree(
        comm: &Communicator,
        team: &Team,
        (own_blocks, is_chosen): (usize, bool),
        most_by_default: [usize; 2],
    ) -> Result<Self> {
        let mut paths = Vec::new();
        for &rank in team.world_ranks().iter().filter(|&&rank| rank != comm.rank()) {
            paths.push(comm.placement().paths[rank]);
        }
        let is_direct = paths.iter().all(|&path| path == Transport::Direct);
        let members =
            plan::allgather(comm, team, MemberLimits { blocks: own_blocks, is_chosen, is_direct })?;
        let is_direct = members.iter().all(|member| member.is_direct);
        let mut blocks = own_blocks;
        for member in &members {
            blocks = blocks.min(member.blocks);
            if !member.is_chosen {
                blocks = blocks.min(most_by_default[usize::from(!is_direct)]);
            }
        }
        // A kernel on the CPU has one core, on which further threads would only take turns. A plan that is
        // told its SMs keeps a GPU's grid, as it does in the simulator.
        let is_single_thread = comm.placement().backend == Backend::Cpu
            && !members.iter().any(|member| member.is_chosen);
        // Sockets reach only host memory, so mailboxes there save a copy at each end. All ranks'
        // copies of a window must be in the same kind of memory.
        let uses_tcp = plan::on_any_rank(comm, paths.contains(&Transport::Tcp))?;
        let memory = if uses_tcp { Memory::Host } else { Memory::Device };
        Ok(Self {
            blocks: if is_single_thread { 1 } else { blocks },
            is_direct,
            is_single_thread,
            memory,
        })
    }
}
