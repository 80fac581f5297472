//! The transports, driven directly, with all ranks stepped in turn by one thread.

mod acknowledgements;
mod batch_model;
mod batches;
mod fake_gpu;
mod listener;
mod model;
mod ordering;
mod random_programs;
mod refusals;
mod rig;
mod set_up;
mod sleeping;
mod splicing;
mod vanishing_peers;
