use std::path::PathBuf;

use cloister_owner::Error;
use cloister_owner::unseal::unseal;

use crate::arguments::KeyArgs;
use crate::console::{self, Console};

#[derive(clap::Args)]
pub struct Args {
    /// The sealed model
    sealed: PathBuf,
    /// Where to write the ONNX file, or a language model's GGUF file or Hugging Face folder
    #[arg(long, short, value_name = "PATH")]
    output: PathBuf,
    /// Write only the LoRA adapter of a model that was trained with --lora, as a folder for PEFT
    #[arg(long)]
    adapter: bool,
    #[command(flatten)]
    key: KeyArgs,
}

impl Args {
    pub fn run(self, console: Console) -> Result<(), Error> {
        let unsealed = unseal(&self.sealed, self.key.key.as_deref(), &self.output, self.adapter)?;
        if let Some(warning) = unsealed.warning() {
            console::warn(format_args!("{warning}"));
        }
        unsealed.note().into_iter().for_each(console::note);
        console.result(&unsealed.describe(), || self.output.display().to_string())
    }
}
