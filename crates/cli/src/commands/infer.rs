use cloister_client::Trust;
use cloister_owner::Error;

use super::request::{Preparing, Request};
use crate::arguments::Calling;
use crate::console::{self, Console};
use crate::roles;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    calling: Calling,
    /// The model to call, if the service has several
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    #[command(flatten)]
    request: Request,
    #[command(flatten)]
    preparing: Preparing,
}

impl Args {
    pub fn run(mut self, console: Console) -> Result<(), Error> {
        self.request.preparing = self.preparing;
        let trust = Trust::load(&self.calling.trusting.trust)?;
        self.request.protect(&trust.path)?;
        roles::block_on(async {
            let service = self.calling.connect(trust).await?;
            if let Some(outage) = &service.verdict().outage {
                console::warn(format_args!("going by the key service's last answer: {outage}"));
            }
            self.request.send(&service, self.model.as_deref(), console).await
        })
    }
}
