//! The model that a run starts from, in any format that can be trained.

use std::path::Path;

use cloister_formats::{ImportedModel, ModelSource, Weights};
use cloister_graph::{Attachment, Model, Origin, Recipe};
use cloister_media::data::TextModel;
use cloister_media::text::{self, TextProcessor};
use cloister_net::Fingerprint;
use cloister_vault::{Key, open_regular};

use crate::local::{ImportOptions, load_key};
use crate::{Error, SourceFiles};

/// Loads the model's key, if it is a sealed file.
pub(crate) fn key_if_sealed(model: &Path, named: Option<&Path>) -> Result<Option<Key>, Error> {
    let is_sealed = !ModelSource::has_text_files(model)? && cloister_vault::is_sealed(model)?;
    is_sealed.then(|| load_key(model, named, ("model", "--model-key"))).transpose()
}

impl ImportOptions {
    /// Imports a model to train it, with the hyperparameters that a Darknet cfg suggests. `key` is
    /// that of a sealed model.
    pub(super) fn import_to_train(
        &self,
        (path, key): (&Path, Option<&Key>),
        seed: u64,
    ) -> Result<(ImportedModel, Option<Recipe>), Error> {
        if key.is_some() || ModelSource::has_text_files(path)? {
            return Ok((self.import_whole((path, key), Weights::Beside)?, None));
        }
        let (mut imported, recipe) =
            cloister_formats::read_model_to_train(path, self.weights.as_deref(), seed)?;
        let identity = SourceFiles::hash(path, &[], &imported)?.identity();
        imported.model.origin = Some(Origin::new(identity));
        self.annotate(&mut imported)?;
        Ok((imported, recipe))
    }

    /// Loads what it takes to tokenize texts for the model at `path`, whose key is at `key` or
    /// beside it if it is sealed.
    pub(crate) fn text_model(&self, path: &Path, key: Option<&Path>) -> Result<TextModel, Error> {
        let key = key_if_sealed(path, key)?;
        let imported = self.import_whole((path, key.as_ref()), Weights::Unneeded)?;
        let tokenizer = imported.attachment(Attachment::TOKENIZER)?;
        let Some((tokenizer, recipe)) =
            tokenizer.zip(imported.attachment(Attachment::TEXT_RECIPE)?)
        else {
            return Err(no_tokenizer(path));
        };
        Ok(TextModel {
            processor: TextProcessor::load(&tokenizer, &recipe)?,
            tokenizer: Fingerprint::of(&tokenizer).to_string(),
            model: imported.model,
        })
    }

    /// Imports a model with the files that are sealed with it.
    fn import_whole(
        &self,
        (path, key): (&Path, Option<&Key>),
        weights: Weights,
    ) -> Result<ImportedModel, Error> {
        let Some(key) = key else {
            let source = self.read(path, weights)?;
            check_task(&source.imported.model, path)?;
            return Ok(self.import(path, source, weights)?.0);
        };
        if self.weights.is_some() {
            return Err(Error::input("a sealed model has its weights; leave out --weights"));
        }
        let mut imported = ImportedModel::of_sealed(Box::new(open_regular(path)?), path, key)?;
        if imported.model.language.is_some() && self.has_language_options() {
            return Err(Error::input(
                "--quantize, --context and --pad-tokens were settled when the model was sealed; \
                 leave them out",
            ));
        }
        check_task(&imported.model, path)?;
        self.annotate(&mut imported)?;
        Ok(imported)
    }
}

/// Makes an encoder's recipe give its outputs as they are, since they become quantities.
pub(super) fn serve_as_regression(imported: &mut ImportedModel) -> Result<(), Error> {
    if let Some(recipe) = imported.attachment(Attachment::TEXT_RECIPE)? {
        imported.attach(Attachment::TEXT_RECIPE, text::without_sigmoid(&recipe)?)?;
    }
    Ok(())
}

pub(super) fn no_tokenizer(model: &Path) -> Error {
    let problem = "it has no tokenizer, so it does not take text; name a GGUF file, or the whole \
                   folder of a language model or a text classifier with its tokenizer.json";
    Error::input(problem).context(model.display())
}

/// Refuses an encoder that has no head for whole texts.
fn check_task(model: &Model, path: &Path) -> Result<(), Error> {
    let is_encoder =
        model.language.is_none() && model.inputs.iter().any(|it| it.name == "input_ids");
    if !is_encoder || model.outputs.iter().any(|it| it.name == "logits" && it.shape.len() == 2) {
        return Ok(());
    }
    let problem = "an encoder is trained as a classifier of whole texts, and this one has no output \
                   \"logits\" of [batch, classes]. Export it with such a head:\n  \
                   optimum-cli export onnx --model MODEL --task text-classification FOLDER";
    Err(Error::input(problem).context(path.display()))
}
