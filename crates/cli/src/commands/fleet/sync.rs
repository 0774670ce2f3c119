use std::path::PathBuf;
use std::time::Duration;

use cloister_owner::Error;
use cloister_protocol::Error as KeysError;
use serde_json::json;

use crate::arguments::duration;
use crate::bucket::follower;
use crate::console::Console;
use crate::roles;

#[derive(clap::Args)]
pub struct Args {
    /// With the variables that `cloister keys` takes. Only *.sealed is copied
    #[arg(value_name = "s3://BUCKET/PREFIX")]
    bucket: String,
    folder: PathBuf,
    /// Go on until stopped, and look again this often. It then also removes what leaves the bucket
    #[arg(long, value_name = "TIME", value_parser = duration)]
    every: Option<Duration>,
}

impl Args {
    pub fn run(self, console: Console) -> Result<(), Error> {
        roles::log();
        let mut follower = follower(&self.bucket, self.folder)?;
        roles::block_on(async {
            let files = match follower.update().await {
                // A pod's helper that restarts in an outage must not take its server down.
                Err(error @ KeysError::Network(_)) if self.every.is_some() => {
                    tracing::warn!("{error}");
                    None
                }
                files => Some(files?),
            };
            let announce = || {
                console.result(&json!({"files": files}), || {
                    files.map_or("no answer yet".into(), |files| format!("{files} sealed files"))
                })
            };
            match self.every {
                Some(every) => roles::until_stopped(follower.follow(every), announce).await,
                None => announce(),
            }
        })
    }
}
