use std::path::{Path, PathBuf};

use cloister_client::receipts::{self, Receipts, Source};
use cloister_client::rows::{Rows, is_table};
use cloister_client::{CallRecord, Trust};
use cloister_owner::{Error, local};
use cloister_vault::Access;
use cloister_vault::file::Output;
use serde_json::{Value, json};

use super::request::{PreprocessArgs, split};
use crate::arguments::LayoutArgs;
use crate::console::{self, Console};

#[derive(clap::Args)]
pub struct Args {
    /// The file from `infer --receipt` or `--transcript`, a receipt in Base64, or a whole answer of
    /// the REST or OpenAI API
    receipt: PathBuf,
    /// Check that these were the inputs, given as for `infer`
    #[arg(long = "input", short, value_name = "[NAME=]FILE", num_args = 1..)]
    inputs: Vec<PathBuf>,
    /// Check that these were the outputs, as `infer --output` saves them
    #[arg(long, short, value_name = "FILE.npz")]
    output: Option<PathBuf>,
    /// The trust file
    #[arg(long, value_name = "FILE", default_value = "trust.toml")]
    trust: PathBuf,
    /// Accept only this one of the trust file's services
    #[arg(long, value_name = "NAME")]
    service: Option<String>,
    #[command(flatten)]
    preprocess_args: PreprocessArgs,
    #[command(flatten)]
    layout: LayoutArgs,
}

/// The flags by which a call asks for receipts.
#[derive(clap::Args, Default)]
pub struct ReceiptArgs {
    /// Save the server's signed statement of which model gave this answer, for `cloister receipt`
    #[arg(long, value_name = "FILE")]
    receipt: Option<PathBuf>,
    /// Save that receipt together with the tensors or tokens that it covers, as JSON
    #[arg(long, value_name = "FILE")]
    transcript: Option<PathBuf>,
}

impl ReceiptArgs {
    pub fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.receipt.iter().chain(&self.transcript)
    }

    /// Refuses now what could not be saved after the call. `others` are the call's other outputs.
    pub fn check<'a>(&'a self, others: impl Iterator<Item = &'a PathBuf>) -> Result<(), Error> {
        let all = Vec::from_iter(self.paths().chain(others));
        for (at, path) in self.paths().enumerate() {
            all[at + 1..].iter().try_for_each(|other| local::check_distinct(path, other))?;
        }
        for (path, output) in self.outputs() {
            output.create(path, Access::Owner)?;
        }
        Ok(())
    }

    /// `is_plain` says whether the receipt can be checked against the files of the call.
    pub fn save(&self, record: &CallRecord, is_plain: bool) -> Result<(), Error> {
        let Some(transcript) = record.transcript() else { return Ok(()) };
        for (path, output) in self.outputs() {
            let is_json = output == Output::Transcript;
            let bytes = if is_json { transcript.to_json().into() } else { transcript.to_cose() };
            output.save(path, Access::Owner, &bytes)?;
        }
        if !is_plain && self.transcript.is_none() {
            console::note(
                "the receipt covers the model's own tokens or tensors; to tie it to this answer \
                 later, save those with --transcript FILE",
            );
        }
        Ok(())
    }

    fn outputs(&self) -> impl Iterator<Item = (&Path, Output)> {
        let all = [(&self.receipt, Output::Receipts), (&self.transcript, Output::Transcript)];
        all.into_iter().filter_map(|(path, output)| Some((path.as_deref()?, output)))
    }
}

impl Args {
    pub fn run(self, console: Console) -> Result<(), Error> {
        let trust = Trust::load(&self.trust)?.narrowed(self.service.as_deref())?;
        let receipts = Receipts::read(&self.receipt, &trust)?;
        console::warn_if_simulated(receipts.is_simulated());
        if !self.inputs.is_empty() {
            self.check_inputs(&receipts)?;
        }
        self.output.iter().try_for_each(|path| receipts::check_outputs(&receipts, path))?;

        if receipts.source == Source::Answer && self.output.is_none() {
            console::note(
                "warning: only the file's receipts were checked, and not the text or the numbers \
                 of its answer",
            );
        }

        let is_transcript = receipts.source == Source::Transcript;
        let all = Vec::from_iter(receipts.all.iter().map(|receipt| receipt.describe()));
        let mut json = all[0].clone();
        json["inputs_match"] = (is_transcript || !self.inputs.is_empty()).then_some(true).into();
        json["outputs_match"] = (is_transcript || self.output.is_some()).then_some(true).into();
        json["receipts"] = json!(all);
        console.result(&json, || self.text(&json))
    }

    fn check_inputs(&self, receipts: &Receipts) -> Result<(), Error> {
        let model = receipts::model_of(receipts)?;
        let (ports, parameters) = (model.ports(), &model.parameters);
        if let [only] = &self.inputs[..]
            && let (_, path) = split(only, &ports)
            && is_table(path, &ports, parameters)
        {
            let rows = Rows::read(path, &self.layout.layout(), &ports, parameters)?;
            return Ok(receipts::check_inputs(receipts, rows.batches())?);
        }
        let tensors = self.preprocess_args.gather(&self.inputs, &ports, &model)?.finish()?;
        Ok(receipts::check_inputs(receipts, [tensors].into_iter())?)
    }

    fn text(&self, json: &Value) -> String {
        let plain = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
        let field = |name: &str| plain(&json[name]);
        let checked = |name: &str, is_given: bool, flag: &str| match is_given {
            true => "match the files given".into(),
            false if json[name] == true => "match the transcript's tensors or tokens".into(),
            false => format!("NOT compared; give them with {flag}, or check a transcript"),
        };
        let mut lines = vec![
            ("signature", "valid, by an attested server".into()),
            ("service", format!("{}, at version {}", field("service"), field("deployment"))),
            ("model", format!("{}, version {}", field("model"), field("version"))),
            ("identity", json["identity"].as_str().unwrap_or("none was sealed with it").into()),
        ];
        lines.extend(json["quantized"].as_str().map(|format| ("quantized to", format.into())));
        let names = [
            ("attested run", "run"),
            ("trained from", "start"),
            ("trained on", "data"),
            ("trained with", "settings"),
        ];
        for (name, key) in names.into_iter().filter(|(_, key)| !json["training"][key].is_null()) {
            lines.push((name, plain(&json["training"][key])));
        }
        let caller = if json["role"] == "client" { "client " } else { "" };
        lines.extend([
            ("sealed file", field("digest")),
            ("code", field("measurement")),
            ("caller", format!("{caller}{}", field("caller"))),
            ("time", format!("{}, by the host's clock", field("time"))),
            ("call", field("id")),
            ("requests", json["receipts"].as_array().map_or(0, Vec::len).to_string()),
            ("inputs", checked("inputs_match", !self.inputs.is_empty(), "--input")),
            ("outputs", checked("outputs_match", self.output.is_some(), "--output")),
        ]);
        lines.iter().map(|(name, value)| format!("{name:14}{value}\n")).collect()
    }
}
