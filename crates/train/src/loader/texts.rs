//! What loading texts adds: all of a run's sets are for one tokenizer, and are padded to one length.

use bytemuck::{cast_slice, cast_slice_mut};
use cloister_graph::{Model, Target};

use super::DataLoader;
use crate::Error;

impl DataLoader {
    /// The tokens in the examples of its longest file, if they are texts.
    pub fn text_len(&self) -> Option<usize> {
        self.parts.iter().filter_map(|part| part.text_len).max()
    }

    /// Makes its texts, if it has any, as long as the `longest` of the run.
    pub fn pad_texts(&mut self, longest: Option<usize>, model: &Model) -> Result<(), Error> {
        let Some(len) = longest.filter(|_| self.set.text.is_some()) else { return Ok(()) };
        let ignores_padding = model.language.is_some()
            || model.inputs.iter().any(|port| port.name == "attention_mask");
        if !ignores_padding && self.parts.iter().any(|part| part.text_len != longest) {
            return self.unfit("has shorter texts than another set, and a model without the input attention_mask cannot ignore padding; export it with that");
        }
        self.set.shape[1] = len;
        Ok(())
    }

    /// Checks that it is text if the training set is, and then that it is for the model with this
    /// `tokenizer`, and has that set's kind of `target`.
    pub fn check_text(&self, tokenizer: Option<&str>, target: Target) -> Result<(), Error> {
        let is_alike = (self.set.target == Target::NextToken) == (target == Target::NextToken);
        match (&self.set.text, tokenizer) {
            (Some(text), Some(own)) if text.tokenizer != own => self.unfit(
                "was sealed for a model with another tokenizer; seal it again with --for this one",
            ),
            (None, None) => Ok(()),
            (Some(_), Some(_)) if is_alike => Ok(()),
            _ => self.unfit("has another kind of examples than the training set"),
        }
    }

    /// Copies a record's `len` IDs and flags into `input`, and pads both.
    pub(super) fn load_text(&self, len: usize, record: &[f32], input: &mut [f32]) {
        let pad = self.set.text.as_ref().and_then(|text| text.pad_token).unwrap_or(0);
        let rows = cast_slice_mut::<f32, u32>(input).chunks_mut(self.set.shape[1]);
        for ((row, own), pad) in rows.zip(cast_slice::<f32, u32>(record).chunks(len)).zip([pad, 0])
        {
            row[..len].copy_from_slice(own);
            row[len..].fill(pad);
        }
    }

    fn unfit(&self, problem: &str) -> Result<(), Error> {
        Err(Error::Unfit(format!("{} {problem}", self.parts[0].reader.path().display())))
    }
}
