//! Scenarios for the proxy engine, against a scripted transport and a virtual clock.

mod back_pressure;
mod bad_descriptors;
mod batches;
mod error_records;
mod error_reports;
mod failed_lanes;
mod fake;
mod fuzzed_rings;
mod ordering;
mod pinning;
mod receipts;
mod repeats;
mod rig;
mod ring;
mod splitting;
mod stray_completions;
mod visibility;
