//! Reading kernels' names and parameters out of PTX, so that a launch can be checked against them.

use crate::error::{Result, fail};
use gin_device::entry::ParamType;
use std::collections::HashMap;

/// Each entry's name, with the size of each of its parameters.
pub fn entries(text: &str) -> Vec<(String, Vec<usize>)> {
    let without_comments: Vec<_> =
        text.lines().map(|line| line.split("//").next().unwrap_or("")).collect();
    without_comments.join(" ").split(".entry").skip(1).filter_map(parse_entry).collect()
}

/// Reads what follows `.entry`, such as ` name(.param .u64 a, .param .f32 b) { ...`.
fn parse_entry(text: &str) -> Option<(String, Vec<usize>)> {
    let header = text.strip_prefix(char::is_whitespace)?.split(['{', ';']).next()?;
    let (name, rest) = header.split_once('(').unwrap_or((header, ""));
    let name = name.split_whitespace().next()?;
    let list = rest.split(')').next()?;
    let parameters = list.split(',').filter(|parameter| !parameter.trim().is_empty());
    Some((name.to_owned(), parameters.map(parameter_bytes).collect()))
}

/// The size of a declaration such as `.param .align 8 .b8 name[40]`, or zero if its type is unknown.
fn parameter_bytes(parameter: &str) -> usize {
    let bits = |word: &str| word.strip_prefix(['b', 'u', 's', 'f'])?.parse::<usize>().ok();
    let element_bytes = parameter.split([' ', '\t', '.']).find_map(bits).unwrap_or(0) / 8;
    let elements = match parameter.split(['[', ']']).nth(1) {
        Some(count) => count.trim().parse().unwrap_or(0),
        None => 1,
    };
    element_bytes.saturating_mul(elements)
}

/// By entry: a hash of each parameter's type and layout. `#[kernel]` puts them in the PTX, in a line such as
/// `.visible .global .align 8 .b8 ENTRY_fingerprints[16] = {1, 0, 0, 0, 0, 0, 0, 0, 222, 233};`.
pub fn fingerprints(text: &str) -> HashMap<&str, Vec<u64>> {
    let declarations = text.lines().filter(|line| line.starts_with(".visible .global"));
    declarations.filter_map(parse_fingerprints).collect()
}

fn parse_fingerprints(line: &str) -> Option<(&str, Vec<u64>)> {
    let (before, after) = line.split_once("_fingerprints[")?;
    let entry = before.split_whitespace().last()?;
    let len = after.split(']').next()?.parse().ok()?;
    let mut bytes = Vec::new();
    if let Some(list) = after.split(['{', '}']).nth(1) {
        for byte in list.split(',') {
            bytes.push(byte.trim().parse::<u8>().ok()?);
        }
    }
    // The compiler leaves out the zeros at the end.
    bytes.resize(len, 0);
    // The first word is the number of parameters.
    let words = bytes.chunks_exact(8).skip(1).map(bytemuck::pod_read_unaligned);
    Some((entry, words.collect()))
}

/// Fails unless the host's `types` of a kernel's parameters are those whose fingerprints are `in_ptx`.
pub fn check_parameters(types: &[ParamType], in_ptx: &[u64]) -> Result<()> {
    const CAUSE: &str = "Its crate's PTX is built with the default features and for another target, \
                         so no feature or `cfg` may change a parameter's type";
    if types.len() != in_ptx.len() {
        fail!(
            LaunchRefused,
            "it has {} parameters after its `Gin` on the host, but {} in its PTX. {CAUSE}",
            types.len(),
            in_ptx.len()
        );
    }
    for (index, param) in types.iter().enumerate() {
        if param.fingerprint() != in_ptx[index] {
            fail!(
                LaunchRefused,
                "parameter {} after its `Gin` is `{}` on the host, but has another type or layout in its PTX. {CAUSE}",
                index + 1,
                (param.name)()
            );
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use gin_device::{Buffer, Window};

    #[test]
    fn fingerprints_are_read_with_the_zeros_that_the_compiler_left_out() {
        let text = ".visible .global .align 8 .b8 one_fingerprints[16] = {1, 0, 0, 0, 0, 0, 0, 0, 2, 1};\n\
                    .visible .global .align 8 .b8 none_fingerprints[8];\n\
                    .visible .global .align 8 .b8 other[8];";
        assert_eq!(fingerprints(text), HashMap::from([("one", vec![258]), ("none", vec![])]));
    }

    #[test]
    fn a_parameter_of_another_type_is_named() {
        let types = [ParamType::of::<u32>(), ParamType::of::<Window<f32>>()];
        let with_second = |second: ParamType| {
            check_parameters(&types, &[types[0].fingerprint(), second.fingerprint()])
        };
        with_second(types[1]).unwrap();
        for other in [
            ParamType::of::<Window<f64>>(),
            ParamType::of::<Window<i32>>(),
            ParamType::of::<Buffer<f32>>(),
        ] {
            let message = with_second(other).unwrap_err().to_string();
            assert!(
                message.contains("parameter 2") && message.contains("Window<f32>"),
                "{message}"
            );
        }
        assert!(check_parameters(&types, &[types[0].fingerprint()]).is_err());
    }

    #[test]
    fn entries_are_found_however_they_are_laid_out() {
        let text = "// .entry not_this(\n.visible .entry one(\n\t.param .align 8 .b8 one_0[216], // a, b\n\
                    \t.param .u64 .ptr .align 1 one_1,\n\t.param .f32 one_2\n)\n.maxntid 32, 1, 1\n{ ret; }\n\
                    .func helper(.param .b32 x) { ret; }\n.entry two ( ) { ret; } .entry three\n{ ret; }";
        let expected = [("one", vec![216, 8, 4]), ("two", vec![]), ("three", vec![])];
        assert_eq!(entries(text), expected.map(|(name, sizes)| (name.to_owned(), sizes)));
    }
}
