use std::path::PathBuf;

use cloister_owner::Error;
use cloister_owner::rekey::{RekeyOptions, Rekeyed, rekey};
use cloister_vault::{Cipher, Kind};
use serde_json::json;

use crate::arguments::KeyArgs;
use crate::console::{self, Console};

#[derive(clap::Args)]
pub struct Args {
    /// A sealed model, data set or file for a job
    sealed: PathBuf,
    #[command(flatten)]
    key: KeyArgs,
    /// The key to change to, which is created if it is missing. Name the present key to change only
    /// the cipher [default: a new key beside the output, in place of one that becomes X.old.key]
    #[arg(long, value_name = "FILE")]
    new_key: Option<PathBuf>,
    /// aegis-128x2, aegis-128l or aes-256-gcm [default: unchanged]
    #[arg(long)]
    cipher: Option<Cipher>,
    /// Where to write [default: in place of the sealed file]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
}

impl Args {
    pub fn run(self, console: Console) -> Result<(), Error> {
        let Self { sealed, key: KeyArgs { key }, new_key, cipher, output } = self;
        let bar = console::bar("sealing {wide_bar} {bytes}/{total_bytes}, {eta} left");
        let options = RekeyOptions { key, new_key, output, cipher };
        let Rekeyed { path, kind, key_path, key_is_new, old_key_path } =
            rekey(&sealed, options, |done, total| console::advance(&bar, done, total))?;
        drop(bar);
        console::note_key(&key_path, key_is_new);
        if let Some(old) = &old_key_path {
            let old = old.display();
            console::note(format_args!(
                "the key that was there is now {old}; delete it once no file needs it"
            ));
        }
        console::note(match kind {
            Kind::Model => "the file has a new digest: give it to the servers, and deploy it",
            Kind::Data => {
                "the file has a new digest, so a run that began on the old one needs that to resume"
            }
            _ => "the file has a new digest, so a policy that pins it must change",
        });
        let (digest, path) = (cloister_vault::digest(&path)?.to_string(), path.to_string_lossy());
        let (key, old) =
            (key_path.to_string_lossy(), old_key_path.as_ref().map(|it| it.to_string_lossy()));
        let json = json!({"sealed": path, "key": key, "old_key": old, "digest": digest});
        console.result(&json, || path.to_string())
    }
}
