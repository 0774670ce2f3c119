use cloister_client::Trust;
use cloister_owner::Error;

use super::receipt::ReceiptArgs;
use super::request::{PreprocessArgs, RequestArgs};
use crate::arguments::ClientArgs;
use crate::console::Console;
use crate::runtime;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    client_args: ClientArgs,
    /// The model to call, if the service has several. NAME@VERSION calls a kept version
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    #[command(flatten)]
    request: RequestArgs,
    #[command(flatten)]
    preprocess_args: PreprocessArgs,
    #[command(flatten)]
    receipt_args: ReceiptArgs,
}

impl Args {
    pub fn run(mut self, console: Console) -> Result<(), Error> {
        self.request.preprocess_args = self.preprocess_args;
        self.request.receipt_args = self.receipt_args;
        let trust = Trust::load(&self.client_args.trust_args.trust)?;
        self.request.protect(&trust.path)?;
        runtime::block_on(async {
            let service = self.client_args.connect_to_call(trust).await?;
            self.request.send(&service, self.model.as_deref(), console).await
        })
    }
}
