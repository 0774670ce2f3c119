use std::path::PathBuf;

use cloister_client::tail::views;
use cloister_client::text::Texts;
use cloister_engine::trim_heap;
use cloister_owner::{Error, local, text};
use cloister_platform::code::unmap_so_far;
use cloister_protocol::inference::ModelMetadata;

use super::profile::Profile;
use super::prompt;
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
    #[arg(long, conflicts_with_all = ["prompt", "texts"])]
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
        if let Some((prompt, options)) = self.request.prompt()? {
            drop(runner);
            return prompt::run((model, &metadata), (&prompt, &options), &self.budget, console);
        } else if !self.request.texts.is_empty() {
            self.request.check_output()?;
            let (texts, query) = (self.request.texts.clone(), self.request.query.as_deref());
            let texts = Texts::new(text::open(&model, &metadata)?.into(), texts, query)?;
            trim_heap();
            let results = text::run(&mut runner, &model, &texts)?;
            return self.request.answer_texts(&metadata.name, &results, console);
        }
        if let Some(rows) =
            self.request.rows(&description.inputs, &metadata)?.filter(|_| !self.profile)
        {
            let outputs = local::run_rows(&mut runner, &model, &rows)?;
            return self.request.answer_rows(&metadata, (&rows, &outputs), console);
        }
        let loaded = self.request.load(&description.inputs, &metadata)?;
        let profile = self
            .profile
            .then(|| Profile::measure(&mut runner, &model, &loaded.tensors))
            .transpose()?;
        // Planning, running and answering each need other code, which need not add up in the RSS.
        unmap_so_far();
        runner
            .prepare(&model, &Vec::from_iter(loaded.tensors.iter().map(|it| it.shape().into())))?;
        unmap_so_far();
        let outputs = runner.run(&model, &loaded.tensors)?;
        unmap_so_far();
        let names = description.outputs.iter().map(|port| &port.name[..]);
        let outputs: Vec<_> = names.zip(outputs.iter()).collect();
        let finished = local::tail(&model)?.map(|tail| tail.run(&outputs)).transpose()?;
        let outputs = finished.as_deref().map_or(outputs, views);
        self.request.answer(&metadata, &loaded, (&outputs, profile), console)
    }
}
