//! The parameters that the plan's kernels start with.

/// Defines a kernel that takes the plan's parameters, and then its own. Its body gets the former as a
/// [`KernelPlan`](crate::plan::KernelPlan). The host's `arguments!` passes them in the same order.
///
/// Without `network`, the kernel is for teams whose members are all direct, and leaves out the network's code.
macro_rules! plan_kernel {
    (
        $(#[$attribute:meta])*
        $name:ident(network: $has_network:literal, threads: $threads:tt)
        |$plan:ident, $($parameter:ident: $type:ty),+ $(,)?| $body:block
    ) => {
        $(#[$attribute])*
        #[kernel(max_threads = $threads)]
        pub fn $name(
            gin: Gin,
            shape: $crate::plan::Shape,
            program: $crate::plan::Program,
            peers: Buffer<$crate::plan::Peer>,
            staging: Window<u8>,
            state: Window<u64>,
            stall_record: Buffer<u64>,
            signals: Signal,
            $($parameter: $type),+
        ) -> Result<(), Fatal> {
            let has_network = $has_network;
            let gin = if has_network { gin } else { gin.direct_only() };
            let gin = if shape.masks_failures != 0 { gin.carrying_on().best_effort() } else { gin };
            let $plan = $crate::plan::KernelPlan {
                gin,
                shape,
                program,
                peers,
                staging,
                state,
                stall_record,
                signals,
                has_network,
            };
            $body
        }
    };
}

pub(crate) use plan_kernel;
