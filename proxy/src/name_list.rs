//! NCCL's syntax for choosing devices and interfaces by name.

/// A parsed list of comma-separated name prefixes. A leading `=` makes them exact names, and a
/// leading `^` makes them exclusions.
pub struct NameList<'a> {
    pub excludes: bool,
    pub entries: Vec<&'a str>,
    exact: bool,
}

impl<'a> NameList<'a> {
    pub fn parse(text: &'a str) -> Self {
        let separates = |letter: char| letter == ',' || letter.is_whitespace();
        let is_mark = |letter: char| matches!(letter, '^' | '=') || letter.is_whitespace();
        let names = text.trim_start_matches(is_mark);
        let marks = &text[..text.len() - names.len()];
        // People repeat the marks on each entry, as in `^lo,^docker`.
        let unmarked = |entry: &'a str| entry.trim_start_matches(|letter| marks.contains(letter));
        Self {
            excludes: marks.contains('^'),
            exact: marks.contains('='),
            entries: names.split(separates).map(unmarked).filter(|name| !name.is_empty()).collect(),
        }
    }

    /// Returns an entry that has a `^` or `=` which the list as a whole lacks. Such an entry could
    /// never match.
    pub fn misplaced_mark(&self) -> Option<&'a str> {
        self.entries.iter().copied().find(|entry| entry.contains(['^', '=']))
    }

    /// Whether `entry` selects `name`, in any letter case.
    pub fn matches(&self, entry: &str, name: &str) -> bool {
        let start = if self.exact { Some(name) } else { name.get(..entry.len()) };
        start.is_some_and(|start| start.eq_ignore_ascii_case(entry))
    }
}
