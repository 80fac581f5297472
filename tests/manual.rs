//! The manual's links, names and code.

use std::fs;
use std::path::{Path, PathBuf};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(Path::new(ROOT).join(path)).unwrap()
}

fn files(folder: &Path, extension: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(Path::new(ROOT).join(folder)).unwrap().map(|it| it.unwrap().path());
    let within = |path: PathBuf| match path.is_dir() {
        true => files(&path, extension),
        false => Vec::from_iter(path.extension().is_some_and(|it| it == extension).then_some(path)),
    };
    entries.flat_map(within).collect()
}

fn pages() -> Vec<PathBuf> {
    let readmes = ["README.md", "examples/README.md"].map(|page| Path::new(ROOT).join(page));
    files("docs".as_ref(), "md").into_iter().chain(readmes).collect()
}

fn prose(page: &Path) -> String {
    read(page).split("```").step_by(2).collect()
}

fn anchors(page: &Path) -> Vec<String> {
    let is_kept = |c: &char| c.is_alphanumeric() || "-_ ".contains(*c);
    let anchor = |heading: &str| String::from_iter(heading.chars().filter(is_kept));
    (prose(page).lines().filter(|line| line.starts_with('#')))
        .map(|heading| anchor(heading).trim().to_lowercase().replace(' ', "-"))
        .collect()
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let mut broken = Vec::new();
    for page in pages() {
        for link in prose(&page).split("](").skip(1).filter_map(|rest| rest.split(')').next()) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let is_there = || {
                target.exists() && (anchor.is_empty() || anchors(&target).contains(&anchor.into()))
            };
            if !link.starts_with("https://") && !is_there() {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn every_page_is_listed_and_its_rust_is_compiled() {
    let index = read("docs/README.md");
    let library = read("src/lib.rs");
    let compiled = Vec::from_iter(library.lines().filter(|line| line.contains("pages!(")));
    for page in files("docs".as_ref(), "md") {
        let name = page.file_stem().unwrap().to_str().unwrap();
        if name == "README" {
            continue;
        }
        assert!(index.contains(&format!("({name}.md)")), "docs/README.md omits {name}");
        // `tests/install` follows the tutorial in a project of its own.
        if read(&page).contains("```rust") && name != "tutorial" {
            let mut names = compiled.iter().flat_map(|line| line.split(['(', ' ', ')']));
            assert!(names.any(|it| it == name), "src/lib.rs omits {name}");
        }
    }
}

#[test]
fn every_call_that_the_prose_names_exists() {
    let api = read("tests/api.txt");
    let mut unknown = Vec::new();
    for page in pages() {
        for code in prose(&page).split('`').skip(1).step_by(2) {
            let Some(call) = ["gin.", "comm.", "moe."].iter().find_map(|it| code.strip_prefix(it))
            else {
                continue;
            };
            let name = call.split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap();
            if !['(', '<'].iter().any(|next| api.contains(&format!("fn {name}{next}"))) {
                unknown.push(format!("{}: {code}", page.display()));
            }
        }
    }
    assert!(unknown.is_empty(), "{unknown:#?}");
}
