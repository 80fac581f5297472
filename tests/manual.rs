//! Checks that the manual's links, paths and calls exist, and that its Rust examples are compiled.

use std::fs;
use std::path::{Path, PathBuf};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(Path::new(ROOT).join(path)).unwrap()
}

/// The pages in `docs/`.
fn manual_pages() -> Vec<PathBuf> {
    let entries = fs::read_dir(Path::new(ROOT).join("docs")).unwrap();
    let paths = entries.map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|extension| extension == "md")).collect()
}

/// The pages in `docs/`, and the READMEs outside it.
fn all_pages() -> Vec<PathBuf> {
    let mut pages = manual_pages();
    pages.push(Path::new(ROOT).join("README.md"));
    pages.push(Path::new(ROOT).join("examples/README.md"));
    pages
}

/// A page's text without its code blocks.
fn prose(page: &Path) -> String {
    read(page).split("```").step_by(2).collect()
}

/// Everything that a page's prose has between backticks.
fn code_spans(page: &Path) -> Vec<String> {
    prose(page).split('`').skip(1).step_by(2).map(str::to_owned).collect()
}

/// The anchors that GitHub gives to a page's headings.
fn anchors(page: &Path) -> Vec<String> {
    let mut anchors = Vec::new();
    for heading in prose(page).lines().filter(|line| line.starts_with('#')) {
        let words: String =
            heading.chars().filter(|c| c.is_alphanumeric() || "-_ ".contains(*c)).collect();
        anchors.push(words.trim().to_lowercase().replace(' ', "-"));
    }
    anchors
}

/// Whether the relative `link` on `page` leads to a file, and to a heading if it names one.
fn resolves(page: &Path, link: &str) -> bool {
    let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
    let target = if file.is_empty() { page.to_owned() } else { page.with_file_name(file) };
    target.exists() && (anchor.is_empty() || anchors(&target).contains(&anchor.to_owned()))
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let mut broken = Vec::new();
    for page in all_pages() {
        for rest in prose(&page).split("](").skip(1) {
            let link = rest.split(')').next().unwrap();
            if !link.starts_with("https://") && !resolves(&page, link) {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn every_path_that_the_prose_names_exists() {
    // `src/` is left out, because the tutorial's project has one too.
    const FOLDERS: [&str; 8] =
        ["benches/", "device/", "examples/", "host/", "proxy/", "ptx/", "python/", "tests/"];
    let mut missing = Vec::new();
    for page in all_pages() {
        for code in code_spans(&page) {
            // A command may have arguments after its path.
            let path = code.split(' ').next().unwrap();
            let is_in_repository = FOLDERS.iter().any(|folder| path.starts_with(folder));
            if is_in_repository && !Path::new(ROOT).join(path).exists() {
                missing.push(format!("{}: {path}", page.display()));
            }
        }
    }
    assert!(missing.is_empty(), "{missing:#?}");
}

#[test]
fn every_page_is_listed_and_its_rust_is_compiled() {
    let index = read("docs/README.md");
    let library = read("src/lib.rs");
    let mut compiled = Vec::new();
    for line in library.lines().filter(|line| line.contains("pages!(")) {
        compiled.extend(line.split(['(', ' ', ')']));
    }
    for page in manual_pages() {
        let name = page.file_stem().unwrap().to_str().unwrap();
        if name == "README" {
            continue;
        }
        assert!(index.contains(&format!("({name}.md)")), "docs/README.md omits {name}");
        // `tests/install` follows the tutorial in a project of its own.
        if read(&page).contains("```rust") && name != "tutorial" {
            assert!(compiled.contains(&name), "src/lib.rs omits {name}");
        }
    }
}

#[test]
fn every_call_that_the_prose_names_exists() {
    const RECEIVERS: [&str; 3] = ["gin.", "comm.", "moe."];
    let api = read("tests/api.txt");
    let stubs = read("python/gin_rt/_native.pyi");
    let mut unknown = Vec::new();
    for page in all_pages() {
        for code in code_spans(&page) {
            let Some(call) = RECEIVERS.iter().find_map(|receiver| code.strip_prefix(receiver))
            else {
                continue;
            };
            let name = call.split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap();
            let in_rust =
                api.contains(&format!("fn {name}(")) || api.contains(&format!("fn {name}<"));
            let in_python =
                stubs.contains(&format!("def {name}(")) && read(&page).contains("```python");
            if !in_rust && !in_python {
                unknown.push(format!("{}: {code}", page.display()));
            }
        }
    }
    assert!(unknown.is_empty(), "{unknown:#?}");
}
