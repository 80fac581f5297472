//! `gin completions`: prints a shell's completion script.

use crate::Result;
use crate::command::console::print;
use clap::{Args, Command};
use clap_complete::Shell;

/// The command line of `gin completions`.
#[derive(Args)]
#[command(after_help = "\
Examples:
  source <(gin completions bash)
  gin completions zsh > ~/.zfunc/_gin
  gin completions fish > ~/.config/fish/completions/gin.fish")]
pub struct Options {
    /// The shell that will read the script
    #[arg(ignore_case = true)]
    shell: Shell,
}

pub fn run(options: &Options, mut gin: Command) -> Result<()> {
    // Given standard output itself, the generator would panic on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(options.shell, &mut gin, "gin", &mut script);
    print(&String::from_utf8_lossy(&script))
}
