//! Lists of ranks in messages. The proxy's messages have them too, so the code is there.

pub use gin_proxy::name_ranks;
