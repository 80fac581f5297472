//! What collectives are built on.
