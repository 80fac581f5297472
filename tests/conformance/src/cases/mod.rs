//! The list of cases.

mod allocators;
mod application_graphs;
mod blocked_driver;
mod completion;
mod compute;
mod device_handle;
mod driver;
mod faults;
mod host;
mod interop;
mod lifecycle;
mod memory;
mod model;
mod numbers;
mod patterns;
mod recovery;
mod release;
mod signals;
mod streams;
mod teams;
mod traffic;
mod transfers;
mod untyped;
mod windows;

use crate::{Case, Needs};
use gin_rt::Config;
use std::time::Duration;

/// Lists the cases, one a line: `module::function [as another_name] [[Needs]] [with configure];`.
macro_rules! cases {
    (@configure) => { std::convert::identity };
    (@configure $configure:expr) => { $configure };
    ($($module:ident::$check:ident $(::<$constant:literal>)? $(as $name:ident)? $([$needs:ident])? $(with $configure:expr)?;)+) => {
        &[$(Case {
            name: [$(stringify!($name),)? stringify!($check)][0],
            configure: cases!(@configure $($configure)?),
            needs: [$(Needs::$needs,)? Needs::Nothing][0],
            module: stringify!($module),
            check: $module::$check $(::<$constant>)?,
        }),+]
    };
}

/// For the cases that wait until the deadline. Set-up has to fit within the timeout too.
fn short_timeout(config: Config) -> Config {
    config.timeout(Duration::from_secs(3))
}

/// Whether a case hangs or races on purpose, which the simulator would report.
pub fn is_simulated_unchecked(name: &str) -> bool {
    ["ends_at_the_deadline", "a_failed_host_wait", "divergent_barriers"]
        .iter()
        .any(|words| name.contains(words))
}

/// Every case.
pub static CASES: &[Case] = cases! {
    transfers::puts_of_any_length_and_alignment_arrive_before_their_signal;
    transfers::puts_of_any_length_and_alignment_arrive_before_their_signal as puts_are_split_and_queued with |c| c.max_message(512).queue_depth(1);
    transfers::gets_are_visible_after_a_flush;
    transfers::gets_are_visible_after_a_flush as gets_are_split_and_queued with |c| c.max_message(512).queue_depth(2);
    transfers::values_of_every_size_arrive;
    transfers::a_rank_can_address_itself;
    transfers::a_source_can_be_reused_after_a_flush;
    transfers::an_empty_put_signals_and_writes_nothing;
    transfers::a_split_put_signals_once_after_its_last_byte with |c| c.max_message(4096);
    transfers::each_context_delivers_its_own_puts;
    transfers::each_context_delivers_its_own_puts as contexts_spread_over_proxy_threads with |c| c.contexts(5).proxy_threads(3);
    transfers::windows_of_both_memories_mix;
    transfers::offsets_and_lengths_pass_4_gib [LargeMemory] with |c| c.timeout(Duration::from_secs(600));

    signals::senders_are_counted_apart_and_summed;
    signals::any_amount_can_follow_a_put;
    signals::waiting_for_the_next_carries_over_between_launches;
    signals::incremental_waits_consume_the_sum_and_each_senders_count_apart;
    signals::a_reset_signal_starts_again_from_zero;
    signals::a_weak_signal_covers_its_own_put;
    signals::a_signal_at_a_window_address_follows_its_data;
    signals::a_signal_at_a_window_address_counts_every_sender;
    signals::counters_wrap_at::<24> as counters_pass_2_to_the_24 with |c| signals::start_below(c, 24);
    signals::counters_wrap_at::<31> as counters_pass_2_to_the_31 with |c| signals::start_below(c, 31);
    signals::counters_wrap_at::<32> as counters_pass_2_to_the_32 with |c| signals::start_below(c, 32);
    signals::counters_wrap_at::<64> as counters_pass_2_to_the_64 with |c| signals::start_below(c, 64);

    completion::a_source_can_be_reused_once_its_counter_has_moved;
    completion::a_source_can_be_reused_after_a_flush_of_its_peer_or_in_two_halves;
    completion::a_counter_counts_each_transfer_once_and_shows_its_gets;
    completion::after_a_quiet_of_all_contexts_one_signal_covers_them;
    completion::after_a_quiet_any_ranks_signal_covers_a_put;
    completion::every_wait_takes_a_deadline_of_its_own;
    completion::a_test_never_waits_and_consumes_only_what_is_there;
    completion::a_source_can_be_reused_after_a_flush_of_its_peer_or_in_two_halves as flushes_of_one_peer_pass_2_to_the_64 with |c| signals::start_below(c, 64);

    patterns::each_lane_issues_its_own_operation;
    patterns::strided_puts_and_gets_move_only_their_rows;
    patterns::an_indexed_put_scatters_rows_unless_one_is_outside;
    patterns::packets_carry_their_own_flags;
    patterns::single_packets_go_round_the_ring;
    patterns::a_direct_peers_window_can_be_viewed;
    patterns::packets_carry_their_own_flags as packets_are_split_only_between_words with |c| c.max_message(1001);

    teams::teams_translate_ranks_both_ways;
    teams::barriers_on_several_teams_run_at_once;

    model::random_programs_keep_the_contract;
    model::random_programs_keep_the_contract as random_programs_keep_the_contract_in_small_queues with |c| c.ring_depth(8).queue_depth(3).max_message(4096).proxy_threads(2);

    traffic::a_thousand_threads_put_their_ids as a_thousand_threads_share_a_ring_of_8 with |c| c.ring_depth(8).contexts(1);
    traffic::a_thousand_threads_put_their_ids as lanes_of_a_warp_use_different_contexts with |c| c.ring_depth(16).contexts(3);
    traffic::a_grid_larger_than_the_device_puts;
    traffic::a_thousand_signalled_puts_pass_a_queue_of_4 with |c| c.queue_depth(4);
    traffic::many_warps_flush_at_once;
    traffic::a_signal_covers_the_puts_of_other_blocks;
    traffic::groups_work_without_members_that_returned;
    traffic::all_to_all_runs_back_to_back;
    traffic::puts_move_while_kernels_fill_the_device [Gpu];

    faults::a_bad_call_faults_and_writes_nothing;
    faults::a_kernel_whose_types_differ_between_the_builds_is_refused [Gpu];
    faults::a_stale_window_is_refused_and_the_next_launch_works [Proxy];
    faults::a_fault_ends_the_other_threads_waits;
    faults::a_wait_ends_at_the_deadline_for_every_member with short_timeout;
    faults::a_grid_barrier_ends_at_the_deadline with short_timeout;
    faults::abort_ends_its_ranks_waits_and_those_for_it;
    faults::divergent_barriers_are_reported [Cpu];

    recovery::a_timeout_says_who_had_signalled_and_the_next_launch_works;
    recovery::a_fault_ends_the_peers_waits_while_its_own_host_is_busy;
    recovery::survivors_carry_on_and_shrink;

    host::launches_that_do_not_fit_are_refused;
    host::launches_run_in_order;
    host::a_dropped_window_still_takes_puts;
    host::windows_are_freed_and_start_zeroed;
    host::ranks_that_disagree_all_get_an_error;
    host::allgather_carries_messages_of_any_length;

    windows::copies_may_differ_in_length;
    windows::the_applications_own_memory_can_be_a_window;
    windows::the_applications_own_memory_can_be_a_buffer;
    windows::a_plain_vector_can_be_one_ranks_copy;
    windows::deregistering_waits_for_what_is_in_flight [Overlap];
    windows::gpu_memory_lasts_as_long_as_a_peer_maps_it [Gpu];
    windows::a_put_that_is_due_in_a_second_lands_in_a_dropped_window;
    allocators::tensors_of_one_segment_are_mapped_and_released_one_by_one [Gpu];
    allocators::virtual_memory_without_a_shareable_handle_is_staged_between_processes [Gpu];
    untyped::untyped_windows_move_elements_of_every_data_type;
    untyped::an_untyped_handle_is_bytes_to_a_kernel_and_refuses_other_types;

    memory::the_host_reads_and_writes_after_the_launches_that_use_the_memory;
    memory::the_host_reads_after_the_transfers_of_an_ended_kernel;
    memory::a_graphs_replays_on_two_streams_run_one_after_the_other;
    memory::memory_is_registered_after_the_launches_that_write_it;
    memory::a_stream_lets_go_of_large_dropped_memory_at_its_next_launch;
    memory::the_host_allocates_copies_and_frees_while_a_kernel_waits [Overlap];
    memory::dozens_of_graphs_hold_thousands_of_launches;
    memory::queued_launches_take_no_threads [Process];
    release::dropped_gpu_memory_comes_back_while_a_kernel_waits [Gpu];
    release::memory_and_communicators_are_freed_while_the_applications_kernel_runs [GpuProcess];
    release::lent_memory_comes_back_while_launches_overlap [Gpu];
    release::deregistered_memory_comes_back_while_the_application_keeps_a_graph [Gpu];
    release::a_running_graph_of_the_application_holds_back_releases_and_reads [Gpu];
    release::destroying_a_large_graph_starts_no_threads [Gpu];
    release::memory_is_registered_after_the_applications_own_writes [Gpu];
    release::memory_is_never_registered_unordered_while_a_kernel_waits [Gpu] with short_timeout;

    streams::host_operations_keep_their_place_among_kernels;
    streams::a_graph_is_replayed_a_hundred_times_with_fresh_outputs;
    streams::a_fault_in_a_graph_is_reported_once_for_each_replay;
    streams::a_failed_host_wait_cancels_the_operations_behind_it with short_timeout;
    streams::a_group_is_submitted_whole;
    streams::a_bad_group_is_refused_and_sends_nothing;
    streams::a_stream_takes_more_work_than_can_be_outstanding;
    streams::a_wait_is_ended_by_a_kernel_that_was_never_launched_before [Overlap];
    blocked_driver::work_completes_while_the_application_blocks_the_driver [GpuProcess];
    application_graphs::a_plans_calls_keep_their_order_across_streams_and_graphs [Gpu];
    interop::the_application_captures_its_own_stream_and_replays_it [Gpu];
    interop::virtual_and_pooled_memory_is_taken_as_far_as_it_is_mapped [Gpu];
    interop::ptx_that_was_built_elsewhere_is_checked_and_launched with |c| c.kernels(*interop::FOREIGN);
    interop::a_kernel_without_the_attribute_communicates_and_reports_its_fault [Gpu];

    device_handle::a_handle_serves_launches_of_any_shape_on_two_streams_at_once [Overlap];
    device_handle::a_handle_serves_the_replays_of_the_applications_graph;
    device_handle::a_handles_kernel_exchanges_signals_with_an_ordinary_launch;
    device_handle::a_handles_wait_ends_at_the_deadline_and_the_handle_works_again;
    device_handle::a_handles_fault_ends_the_peers_waits_before_it_is_checked;
    device_handle::abort_ends_a_handles_waits;
    device_handle::a_handles_grid_barrier_needs_a_cooperative_launch;
    device_handle::a_handles_context_recovers_from_a_refused_put [Proxy];
    device_handle::a_released_handle_frees_its_memory_and_its_kernels_do_not_run;
    device_handle::releasing_a_handle_waits_for_its_queued_kernels [Gpu];
    device_handle::memory_is_dropped_and_allocated_while_a_handles_kernel_waits [Overlap];
    device_handle::a_handle_works_through_extern_c_functions [Gpu];

    lifecycle::a_hundred_cycles_leave_nothing_behind [Process];
    lifecycle::more_thread_ranks_than_hardware_queues_are_refused [Gpu];
    lifecycle::several_communicators_live_in_one_process [Process];

    compute::threads_know_their_indices;
    compute::warps_and_blocks_cooperate;
    compute::blocks_have_their_own_shared_memory;
    compute::vectors_load_at_any_alignment;
    compute::atomics_lose_nothing;
    compute::the_grid_barrier_orders_blocks;
    compute::the_clock_runs_and_kernels_print;
    numbers::small_floats_round_to_nearest_even;
    numbers::small_floats_widen_exactly;
    numbers::float_functions_keep_their_bounds;
};
