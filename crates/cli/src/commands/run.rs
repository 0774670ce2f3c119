use std::path::PathBuf;

use cloister_owner::{Error, local};
use cloister_protocol::inference::ModelMetadata;

use super::profile::Profile;
use super::request::{PreprocessArgs, RequestArgs};
use crate::arguments::{BudgetArgs, KeyArgs};
use crate::console::Console;

#[derive(clap::Args)]
pub struct Args {
    /// The sealed model
    sealed: PathBuf,
    #[command(flatten)]
    request: RequestArgs,
    #[command(flatten)]
    preprocess_args: PreprocessArgs,
    #[command(flatten)]
    budget: BudgetArgs,
    /// Also show each layer's time, its GFLOP/s and its time spent decrypting
    #[arg(long)]
    profile: bool,
    #[command(flatten)]
    key: KeyArgs,
}

impl Args {
    pub fn run(mut self, console: Console) -> Result<(), Error> {
        self.request.preprocess_args = self.preprocess_args;
        let mut runner = self.budget.runner()?;
        self.request.protect(&self.sealed)?;
        let model = local::open(&self.sealed, self.key.key.as_deref())?;
        let description = model.description();
        let metadata = ModelMetadata::of(&local::model_name(&self.sealed), 1, description);
        let loaded = self.request.load(&description.inputs, &metadata)?;
        let profile = self
            .profile
            .then(|| Profile::measure(&mut runner, &model, &loaded.tensors))
            .transpose()?;
        let outputs = runner.run(&model, &loaded.tensors)?;
        let names = description.outputs.iter().map(|port| &port.name[..]);
        let outputs: Vec<_> = names.zip(outputs.iter()).collect();
        self.request.answer(&metadata, &loaded, (&outputs, profile), console)
    }
}
