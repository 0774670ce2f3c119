use std::path::PathBuf;

use cloister_owner::Error;
use cloister_owner::training::{TrainRequest, describe};
use cloister_train::{Progress, Report, Score};
use serde_json::json;

use super::recipe::{HostArgs, TrainArgs};
use crate::arguments::KeyArgs;
use crate::console::{self, Console};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    recipe: TrainArgs,
    #[command(flatten)]
    host_args: HostArgs,
    /// Where to write the trained model, sealed
    #[arg(long, short, value_name = "FILE")]
    output: PathBuf,
    #[command(flatten)]
    key: KeyArgs,
    /// Draw the loss as SVG, with the restarts marked
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
}

impl Args {
    pub fn run(self, console: Console) -> Result<(), Error> {
        let host = self.host_args.host(self.output.clone())?;
        let training =
            TrainRequest::from(self.recipe).open(host, self.key.key.as_deref(), self.plot)?;
        let ([done, steps], key) = (training.steps(), training.key_path.clone());
        console::note_key(&key, training.key_is_new);
        training.note.iter().for_each(console::note);
        let baseline = training.baseline;
        if done > 0 {
            console::note(format_args!(
                "the state has {done} of {steps} steps; going on from there"
            ));
        }
        let bar = console::bar("step {pos}/{len} {wide_bar} {msg}, {eta} left");
        console::advance(&bar, done, steps);
        bar.reset_eta();
        let outcome =
            training.run(move |progress @ &Progress { step, score, validation, .. }| {
                if console.json {
                    return bar.suspend(|| console.result(progress, String::new));
                }
                bar.set_message(words(score));
                bar.set_position(step);
                let is_due =
                    validation.is_some() || (bar.is_hidden() && step % steps.div_ceil(10) == 0);
                if is_due && step < steps {
                    bar.suspend(|| console::note(line([step, steps], score, validation)));
                }
                Ok(())
            })?;
        let (mut json, path) = (describe(&outcome.report), self.output.to_string_lossy());
        (json["sealed"], json["key"]) = (json!(path), json!(key.to_string_lossy()));
        (json["resumed_at"], json["seconds"]) = (json!(outcome.resumed_at), json!(outcome.spent));
        let warning = baseline.warning(&outcome.report);
        warning.iter().for_each(|warning| console::note(format_args!("warning: {warning}")));
        json["warning"] = json!(warning);
        console.result(&json, || format!("{}\n{path}", summary(&outcome.report)))
    }
}

pub(super) fn summary(report: &Report) -> String {
    let last = report
        .score()
        .map_or("no step is done".into(), |score| line(report.steps, score, report.validation()));
    let digest = report
        .weights_sha256
        .map(|digest| format!("\nSHA-256 of the weights: {}", hex::encode(digest)));
    last + &digest.unwrap_or_default()
}

fn line([step, steps]: [u64; 2], score: Score, validation: Option<Score>) -> String {
    let validation =
        validation.map_or(String::new(), |score| format!("; in validation: {}", words(score)));
    format!("step {step} of {steps}: {}{validation}", words(score))
}

fn words(Score { loss, accuracy }: Score) -> String {
    let accuracy =
        accuracy.map_or(String::new(), |share| format!(", accuracy {:.1}%", 100.0 * share));
    format!("loss {loss:.4}{accuracy}")
}
