//! The `#[kernel]` attribute. Use it through `gin-device`.

use proc_macro::TokenStream;
use proc_macro2::TokenStream as Tokens;
use quote::{ToTokens, format_ident, quote, quote_spanned};
use std::hash::{DefaultHasher, Hash, Hasher};
use syn::ext::IdentExt;
use syn::parse::Parser;
use syn::spanned::Spanned;
use syn::{Error, FnArg, ItemFn, LitInt, ReturnType, Safety, Signature, Type};

/// The host implements launching for tuples up to this length.
const MAX_PARAMS: usize = 24;

/// Makes a function a kernel: `fn NAME(gin: Gin, ...) -> Result<(), Fault>`, or with `Fatal`.
///
/// After the `Gin` it may take up to 24 windows, buffers and `Pod` values. The function stays an
/// ordinary one that other kernels can call. Beside it appear a PTX entry and a type of the same
/// name, which the host launches with `comm.launch::<NAME>(grid, arguments)`.
///
/// `#[kernel(max_threads = 512)]` keeps its registers few enough for blocks of that size, and refuses larger ones.
#[proc_macro_attribute]
pub fn kernel(arguments: TokenStream, item: TokenStream) -> TokenStream {
    make_kernel(arguments, item, &quote!(::gin_device))
}

/// Makes a function a kernel, as `gin_device::kernel` does, in a crate that depends on `gin-rt` and not
/// on `gin-device`. Such a kernel has no PTX, so it runs on the CPU and in the simulator.
#[proc_macro_attribute]
pub fn kernel_of_gin_rt(arguments: TokenStream, item: TokenStream) -> TokenStream {
    make_kernel(arguments, item, &quote!(::gin_rt::device))
}

/// `device` is the path by which the caller's crate knows `gin-device`.
fn make_kernel(arguments: TokenStream, item: TokenStream, device: &Tokens) -> TokenStream {
    let function = syn::parse_macro_input!(item as ItemFn);
    let expansion = max_threads(arguments).and_then(|most| expand(&function, most, device));
    let expansion = expansion.unwrap_or_else(Error::into_compile_error);
    let has_inline = function.attrs.iter().any(|attribute| attribute.path().is_ident("inline"));
    // Inlined into its entry, the function reads its parameters from constant memory.
    let inline =
        (!has_inline).then(|| quote!(#[cfg_attr(target_arch = "nvptx64", inline(always))]));
    quote!(#inline #[allow(clippy::too_many_arguments)] #function #expansion).into()
}

/// Parses the attribute's arguments.
fn max_threads(arguments: TokenStream) -> syn::Result<Option<usize>> {
    let mut most = None;
    let parser = syn::meta::parser(|option| {
        if !option.path.is_ident("max_threads") {
            return Err(option.error("#[kernel] takes only `max_threads = NUMBER`"));
        }
        most = Some(option.value()?.parse::<LitInt>()?.base10_parse()?);
        if matches!(most, Some(1..=1024)) {
            Ok(())
        } else {
            Err(option.error("a block has 1 to 1024 threads"))
        }
    });
    parser.parse(arguments).map(|()| most)
}

/// Generates the kernel's launch handle and its PTX entry.
fn expand(function: &ItemFn, max_threads: Option<usize>, device: &Tokens) -> syn::Result<Tokens> {
    let types = parameter_types(&function.sig)?;
    let name = &function.sig.ident;
    let visibility = &function.vis;
    let values: Vec<_> = (0..types.len()).map(|index| format_ident!("__param{index}")).collect();
    let count = types.len();
    let param_types =
        types.iter().map(|ty| quote_spanned!(ty.span()=> #device::entry::ParamType::of::<#ty>()));
    // gin-build reads the bound from the entry's name.
    let bound = max_threads.map(|most| format!("_max{most}")).unwrap_or_default();
    let label = name.unraw().to_string();
    let entry = entry_name(function) + &bound;
    // The host looks for this name beside the entry's.
    let fingerprints = format!("{entry}_fingerprints");
    let max_threads = max_threads.unwrap_or(1024);
    let call = quote!(#name(__gin, #(#values),*).map_err(::core::convert::Into::into));
    let doc = format!("The launch handle of the kernel [`{label}()`].");
    Ok(quote! {
        #[doc = #doc]
        #[allow(non_camel_case_types)]
        #visibility enum #name {}

        const _: () = {
            const __PARAM_TYPES: [#device::entry::ParamType; #count] = [#(#param_types),*];

            // SAFETY: the entry below has this name and these parameters.
            unsafe impl #device::Kernel for #name {
                type Params = (#(#types,)*);
                const NAME: &'static str = #label;
                const ENTRY: &'static str = #entry;
                const MAX_THREADS: usize = #max_threads;
                const PARAM_TYPES: &'static [#device::entry::ParamType] = &__PARAM_TYPES;

                fn call(
                    __gin: #device::Gin,
                    (#(#values,)*): Self::Params,
                ) -> ::core::result::Result<(), #device::Fault> {
                    #call
                }
            }

            // The count comes first, since PTX has no empty arrays.
            #[cfg(target_arch = "nvptx64")]
            #[unsafe(export_name = #fingerprints)]
            static __FINGERPRINTS: [u64; 1 + #count] =
                [#count as u64, #(#device::entry::ParamType::fingerprint_of::<#types>()),*];

            #[cfg(target_arch = "nvptx64")]
            #[allow(improper_ctypes_definitions)] // `Param` vouches for the layouts.
            #[unsafe(export_name = #entry)]
            extern "ptx-kernel" fn __entry(__gin: #device::Gin, #(#values: #types),*) {
                #device::entry::enter(__gin, #[inline(always)] |__gin| #call);
            }
        };
    })
}

/// The types after the `Gin`, if the signature suits a kernel.
fn parameter_types(signature: &Signature) -> syn::Result<Vec<&Type>> {
    let refuse = |at: &dyn ToTokens, why: &str| Err(Error::new_spanned(at, why));
    if !signature.generics.params.is_empty() {
        return refuse(
            &signature.generics,
            "a kernel cannot be generic; call a generic function from it",
        );
    }
    let is_unsafe = matches!(signature.safety, Safety::Unsafe(_));
    if signature.asyncness.is_some() || is_unsafe || signature.abi.is_some() {
        return refuse(
            &signature.ident,
            "a kernel is a plain `fn`: not `async`, `unsafe` or `extern`",
        );
    }
    if matches!(signature.output, ReturnType::Default) {
        return refuse(&signature.ident, "a kernel returns `Result<(), Fault>`");
    }
    let mut types = Vec::new();
    for input in &signature.inputs {
        match input {
            FnArg::Typed(typed) => types.push(&*typed.ty),
            FnArg::Receiver(_) => {
                return refuse(input, "a kernel is a free function, not a method");
            }
        }
    }
    match types.len() {
        0 => refuse(&signature.ident, "a kernel's first parameter is a `Gin`"),
        count if count > MAX_PARAMS + 1 => refuse(
            &signature.inputs,
            "a kernel takes at most 24 parameters after its `Gin`; gather values in a `Pod` struct",
        ),
        _ => Ok(types.split_off(1)),
    }
}

/// The name of the PTX entry. PTX has one flat namespace, so the name carries a hash of the
/// function and its line. PTX that was built from another version of the function then lacks the
/// entry, instead of misreading its arguments.
fn entry_name(function: &ItemFn) -> String {
    let mut hasher = DefaultHasher::new();
    let line = function.sig.ident.span().unwrap().line();
    (function.to_token_stream().to_string(), line).hash(&mut hasher);
    let name = function.sig.ident.unraw().to_string().replace(|c: char| !c.is_ascii(), "_");
    format!("{name}_{:08x}", hasher.finish() as u32)
}
