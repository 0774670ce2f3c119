//! Preparing an [`ImportedModel`] as the start of a training run.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use cloister_graph::{
    Attachment, Constant, DType, Data, DataSet, Dim, Error as GraphError, Layout, Model, Target,
    Tensor,
};
use cloister_vault::{Blob, Key, Kind, Reader};

use super::parameters::is_product;
use super::{ImportedModel, Placement, PreparedModel, Weight, WeightData};
use crate::Error;

/// The most classes that an error lists.
const MAX_LISTED: usize = 10;

impl ImportedModel {
    /// Imports a sealed model. When it is sealed again, a tensor that keeps its layout is copied
    /// chunk by chunk, and any other is decrypted whole.
    pub fn of_sealed(blob: Box<dyn Blob>, path: &Path, key: &Key) -> Result<Self, Error> {
        let (reader, description) = Reader::of(blob, path, key, Kind::Model)?;
        let mut model = Model::decode(&description, &reader.section_lens().collect::<Vec<_>>())?;
        if model.has_tail() {
            let problem =
                "it ends in post-processing that cannot be trained; export it without that";
            return Err(Error::invalid(path, problem));
        }
        let (reader, mut weights) = (Arc::new(reader), HashMap::new());
        let mut attachments = Vec::new();
        for (index, file) in
            (model.weight_lens()?.len()..).zip(std::mem::take(&mut model.attachments))
        {
            let (dtype, shape) = (DType::Uint8, vec![file.len as usize]);
            let data = Data::Section { index, layout: Layout::Plain };
            let constant = Constant { name: String::new(), dtype, shape: shape.clone(), data };
            let content =
                Weight::new(dtype, shape, WeightData::Sealed(reader.clone(), constant.into()));
            attachments.push((file.name, content.map_err(GraphError::Malformed)?));
        }
        for constant in std::mem::take(&mut model.constants) {
            let (name, dtype, shape) =
                (constant.name.clone(), constant.dtype, constant.shape.clone());
            let content = match constant.data {
                Data::Inline(bytes) => WeightData::Memory(bytes.into()),
                Data::Section { .. } => WeightData::Sealed(reader.clone(), Arc::new(constant)),
            };
            weights
                .insert(name, Weight::new(dtype, shape, content).map_err(GraphError::Malformed)?);
        }
        Ok(Self { model, weights, attachments, detector_hint: Default::default() })
    }

    /// Like [`prepare`](Self::prepare), but folds nothing, and gives each trainable parameter its
    /// own section. `head` is a number of outputs and a seed, with which the last layer is
    /// initialised anew.
    pub fn prepare_to_train(mut self, head: Option<(usize, u64)>) -> Result<PreparedModel, Error> {
        // The trained model is served as it is, so its nodes must be in inference mode, however it
        // was exported.
        for node in &mut self.model.nodes {
            match &node.operator[..] {
                "BatchNormalization" => {
                    node.attributes.remove("training_mode");
                    node.outputs.truncate(1);
                }
                "Dropout" => node.inputs.truncate(2),
                _ => {}
            }
        }
        self.detector_hint = Default::default();
        // An earlier run's adapter is merged already, and would not describe the result.
        let adapter = [Attachment::ADAPTER, Attachment::ADAPTER_WEIGHTS];
        self.attachments.retain(|(name, _)| !adapter.contains(&&name[..]));
        self.tie_repeated_layers();
        self.simplify()?;
        self.separate_parameters()?;
        if let Some((outputs, seed)) = head {
            self.replace_head(outputs, seed)
                .map_err(|problem| GraphError::Input(format!("--new-head: {problem}")))?;
        }
        let placement = Placement { stored: self.parameters(), plain: self.tables() };
        Ok(PreparedModel { saves_memory: true, ..self.finish(&placement, None)? })
    }

    /// Checks that the model and `set` agree on whether they are about text, and that its classes
    /// mean what the model's outputs do, unless those are to be replaced.
    pub fn check_data(&self, set: &DataSet, has_new_head: bool) -> Result<(), GraphError> {
        let (model, names) = (&self.model, |labels: &cloister_graph::Labels| {
            let more = if labels.len() > MAX_LISTED { " and others" } else { "" };
            format!("{:?}{more}", Vec::from_iter(labels.iter().take(MAX_LISTED)))
        });
        // These are what `transformers` calls classes that have no names.
        let is_named =
            model.labels.iter().zip(0..).any(|(it, class)| it != format!("LABEL_{class}"));
        let agrees = |(own, other): (&str, &str)| own.to_lowercase() == other.to_lowercase();
        let problem = match (model.language.is_some(), set.target) {
            (true, Target::NextToken) => return Ok(()),
            (true, _) => "a language model is trained on texts or chats; seal them with `cloister \
                          data seal TEXTS --for MODEL`"
                .into(),
            (false, Target::NextToken) => "the data were sealed for a language model, and this \
                                           is none; seal them again with --for this model"
                .into(),
            (false, Target::Class(_))
                if set.text.is_some()
                    && is_named
                    && !has_new_head
                    && !model.labels.iter().zip(set.labels.iter()).all(agrees) =>
            {
                format!(
                    "the data's classes are {}, but the model's are {}; add --new-head, or seal \
                     the data with --labels in the model's order, and give the same --labels here \
                     if they rename its classes",
                    names(&set.labels),
                    names(&model.labels)
                )
            }
            _ => return Ok(()),
        };
        Err(GraphError::Input(problem))
    }

    fn replace_head(&mut self, outputs: usize, seed: u64) -> Result<(), String> {
        let Self { model, weights, .. } = self;
        if model.language.is_some() {
            return Err("a language model keeps its head".into());
        }
        let last = model
            .nodes
            .iter()
            .rfind(|node| is_product(node))
            .ok_or("the model has no layer with weights")?;
        let name = last
            .inputs
            .get(1)
            .filter(|name| weights.get(*name).is_some_and(|weight| weight.shape.len() > 1));
        let name = name.ok_or("the last layer's weights are not stored as they are used")?;
        let axis = usize::from(last.operator != "Conv" && last.int("transB").unwrap_or(0) == 0);
        let mut shape = weights[name].shape.clone();
        shape[axis] = 1;
        // PyTorch's bound for a new layer.
        let bound = (shape.iter().product::<usize>() as f64).sqrt().recip();
        shape[axis] = outputs;
        weights.insert(name.clone(), Weight::random(shape, (seed, 0), bound)?);

        let adds = model.nodes.iter().filter(|node| {
            node.operator == "Add" && node.inputs.iter().any(|name| last.outputs.contains(name))
        });
        for name in last.inputs.iter().skip(2).chain(adds.flat_map(|node| &node.inputs)) {
            if let Some(bias) = weights.get_mut(name) {
                *bias = Tensor::zeros(DType::Float32, vec![outputs])?.into();
            }
        }
        model.labels = Default::default();
        // Other models keep the old declaration, since checkpoints are bound to their bytes.
        if model.inputs.iter().any(|port| port.dtype != DType::Float32) {
            let logits = model.outputs.iter_mut().filter(|port| port.name == "logits");
            logits
                .filter_map(|port| port.shape.last_mut())
                .for_each(|it| *it = Dim::Fixed(outputs));
        }
        Ok(())
    }
}
