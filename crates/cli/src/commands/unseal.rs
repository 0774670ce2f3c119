use std::path::PathBuf;

use cloister_owner::{Error, local};
use serde_json::json;

use crate::arguments::KeyArgs;
use crate::console::Console;

#[derive(clap::Args)]
pub struct Args {
    /// The sealed model
    sealed: PathBuf,
    /// Where to write the ONNX file
    #[arg(long, short, value_name = "FILE")]
    output: PathBuf,
    #[command(flatten)]
    key: KeyArgs,
}

impl Args {
    pub fn run(self, console: Console) -> Result<(), Error> {
        let key = local::key_for(&self.sealed, self.key.key.as_deref())?;
        local::check_distinct(&self.output, &self.sealed)?;
        cloister_formats::unseal(&self.sealed, &key, &self.output)?;
        let path = self.output.to_string_lossy();
        console.result(&json!({"model": path}), || path.to_string())
    }
}
