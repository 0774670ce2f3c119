//! Checks that a model, its data and the settings fit together, before anything is written.

use cloister_graph::{
    Attachment, DType, Data, DataSet, Dim, Labels, Model, Op, ProblemType, Target, TrainingOrigin,
    ValueId,
};
use cloister_kernels::training::MatMul;
use cloister_vault::{Digest, Kind, Reader, RunId};
use ring::digest::{Context, SHA256};
use serde_json::{Map, Value};
use zeroize::Zeroizing;

use super::overhead::HeapOverhead;
use crate::loader::DataLoader;
use crate::network::{Inputs, Network, constants, flat};
use crate::program::{Blueprint, PersistentTiles, Program};
use crate::source::SealedInput;
use crate::{Error, Loss, Settings, Worker};

/// A model, data and settings that have been checked against each other, ready to train.
pub struct TrainJob {
    /// The sealed initial model.
    pub(super) start: Reader,
    /// The trained model's description. Its problem type and origin are filled in on export.
    pub(super) model: Model,
    /// The initial model's identity.
    start_identity: Option<String>,
    pub(super) network: Network,
    pub(super) persistent: PersistentTiles,
    /// The training set, followed by the validation set if there is one.
    pub(super) loaders: Vec<DataLoader>,
    pub(super) settings: Settings,
    pub(super) loss: Loss,
    pub(super) overhead: HeapOverhead,
}

impl TrainJob {
    /// Opens and checks the files. `data` has the training set, optionally followed by a validation
    /// set.
    pub fn new(
        model: SealedInput,
        data: Vec<SealedInput>,
        settings: Settings,
    ) -> Result<Self, Error> {
        Self::pooled(model, data.into_iter().map(|set| vec![set]).collect(), settings)
    }

    /// Like [`Self::new`], but each set may be the concatenation of several owners' files.
    pub fn pooled(
        model: SealedInput,
        data: Vec<Vec<SealedInput>>,
        settings: Settings,
    ) -> Result<Self, Error> {
        settings.validate()?;
        let (start, description) = Reader::of(model.blob, &model.path, &model.key, Kind::Model)?;
        let mut model = Model::decode(&description, &start.section_lens().collect::<Vec<_>>())?;
        drop(description);
        model.problem_type = None;
        let start_identity = model.origin.take().map(|origin| origin.identity);
        let start_labels = model.labels.heap_bytes();
        let pool = |files: Vec<SealedInput>| {
            files.into_iter().map(DataLoader::open).reduce(|all, next| all?.pool(next?))
        };
        let mut loaders = data.into_iter().filter_map(pool).collect::<Result<Vec<_>, _>>()?;
        let longest = loaders.iter().filter_map(DataLoader::text_len).max();
        loaders.iter_mut().try_for_each(|loader| loader.pad_texts(longest, &model))?;
        // The bound on the batch size is for serving. Checking a model takes several examples.
        let bounds = model.bounds.clone();
        if let Some(Dim::Named(batch)) = model.inputs.first().and_then(|port| port.shape.first()) {
            model.bounds.remove(batch);
        }
        let (network, target_scales) = lower(&mut model, &loaders[0].set, &settings)?;
        model.bounds = bounds;
        let (classes, outputs) = (loaders[0].set.labels.clone(), network.outputs());
        let image = match network.inputs {
            Inputs::Floats { image, .. } => image,
            Inputs::Text { len, .. } => flat(2 * len),
        };
        loaders[0].describe(&mut model, image, outputs);
        let tokenizer =
            loaders[0].set.text.is_some().then(|| tokenizer(&model, &start)).transpose()?;
        let target = loaders[0].set.target;
        for loader in &mut loaders {
            loader.adopt_classes(&classes);
            loader.check_text(tokenizer.as_deref(), target)?;
            loader.fit(&model, (image, outputs), &target_scales)?;
        }
        loaders[0].augment(settings.augmentation()?)?;

        let unfit = |problem: &str| Err(Error::Unfit(problem.into()));
        let has_class = |loader: &DataLoader| matches!(loader.set.target, Target::Class(_));
        let (first, last) = (&loaders[0], &loaders[loaders.len() - 1]);
        if first.set.labels != last.set.labels || has_class(first) != has_class(last) {
            return unfit(
                "the validation set has other classes than the training set; seal both with the same --labels",
            );
        }
        if (first.set.dtype, first.set.scale) != (last.set.dtype, last.set.scale) {
            return unfit(
                "the validation set has another type or scale than the training set; seal both alike",
            );
        }
        let (own, other) = (&first.set.columns, &last.set.columns);
        if !(first.has_matched_columns() && last.has_matched_columns())
            && let Some((own, other)) = own.iter().zip(other).find(|(own, other)| own != other)
        {
            return unfit(&format!(
                "the validation set has the column {other:?} where the training set has {own:?}; give both the same columns, in one order"
            ));
        }
        let has_tokens = first.set.target == Target::NextToken;
        let usual = if has_class(first) || has_tokens || network.ends_in_softmax {
            Loss::CrossEntropy
        } else {
            Loss::SquaredError
        };
        let loss = settings.loss.unwrap_or(usual);
        if loss == Loss::SquaredError && network.ends_in_softmax {
            return unfit(
                "a model that ends in a softmax is trained with cross-entropy; leave out --loss, or the softmax",
            );
        }
        if loss == Loss::SquaredError && has_tokens {
            return unfit("a language model is trained with cross-entropy; leave out --loss");
        }
        if loss == Loss::CrossEntropy && outputs == 1 {
            return unfit(
                "cross-entropy needs a model with an output for each class, but this model has only one output",
            );
        }
        let persistent = PersistentTiles::of(&network, &settings);
        let sets = loaders.iter().map(|loader| &loader.set);
        let overhead = HeapOverhead::of((&model, start_labels), &network, sets);
        // From here on, only the model needs the labels.
        loaders.iter_mut().for_each(|loader| loader.set.labels = Labels::default());
        Ok(Self {
            start,
            model,
            start_identity,
            network,
            persistent,
            loaders,
            settings,
            loss,
            overhead,
        })
    }

    /// Checks that the last layer is trained, as it must be if its weights have just been drawn.
    pub fn check_new_head(&self) -> Result<(), Error> {
        let network = &self.network;
        let is_layer = |&id: &ValueId| matches!(network.graph[id].op(), Some(Op::Conv { .. }));
        let weights =
            network.forward().filter(is_layer).filter_map(|id| network.weights(id)).last();
        match weights.map(|index| &network.parameters[index]).filter(|it| !it.is_trainable) {
            Some(frozen) => Err(Error::Unfit(format!(
                "the new head would stay random; add {:?} to --train-only, and do not --freeze it",
                constants(&self.model)[frozen.section].name
            ))),
            None => Ok(()),
        }
    }

    /// The digests of the model's file and of each data set, as they were opened.
    pub(crate) fn digests(&self) -> Vec<Digest> {
        [self.start.digest()]
            .into_iter()
            .chain(self.loaders.iter().map(DataLoader::digest))
            .collect()
    }

    /// How the trained model's outputs are to be read. Squared error on classes gives scores that
    /// only rank the classes, so it has no problem type.
    pub(super) fn problem_type(&self) -> Option<ProblemType> {
        match (self.loss, self.loaders[0].set.target) {
            (_, Target::NextToken) => None,
            (Loss::CrossEntropy, _) => Some(ProblemType::SingleLabelClassification),
            (Loss::SquaredError, Target::Values(_)) => Some(ProblemType::Regression),
            (Loss::SquaredError, Target::Class(_)) => None,
        }
    }

    /// What the trained model says about this job. `run` is the ID of an attested run.
    pub(super) fn origin(&self, run: Option<RunId>) -> TrainingOrigin {
        TrainingOrigin {
            run: run.map(|run| hex::encode(run.0)),
            start: self.start_identity.clone(),
            data: self.loaders.iter().map(|loader| loader.digest().to_string()).collect(),
            settings: serde_json::to_string(&self.settings).expect("it has only plain fields"),
        }
    }

    pub(super) fn programs(&self, worker: Worker) -> Result<Vec<Program>, Error> {
        let Self { network, persistent, settings, .. } = self;
        let program = |(number, loader)| {
            Program::new(Blueprint {
                network,
                persistent,
                settings,
                loader,
                worker,
                is_training: number == 0,
            })
        };
        self.loaders.iter().enumerate().map(program).collect()
    }

    /// The floats of scratch memory that exporting needs. It is never zero.
    pub(super) fn merging_scratch(&self) -> usize {
        if self.network.adapters.is_empty() { 1 } else { MatMul::SCRATCH_LEN }
    }

    /// Everything that determines the result, to which a checkpoint is bound. The model is
    /// identified by its content, since it may be sealed anew at each start.
    pub fn binding(&self) -> Result<Map<String, Value>, Error> {
        let (mut hash, mut buffer) = (Context::new(&SHA256), self.buffer());
        for section in 0..self.start.section_lens().len() {
            self.start.stream(section, &mut buffer, |bytes| {
                hash.update(bytes);
                Ok::<_, Error>(())
            })?;
        }
        hash.update(&self.model.encode()?);
        let Ok(Value::Object(mut run)) = serde_json::to_value(&self.settings) else {
            unreachable!("it is a struct")
        };
        let digest = |number: usize| self.loaders.get(number).map(DataLoader::all_digests);
        let files = [
            ("data", digest(0)),
            ("validation", digest(1)),
            ("model", Some(hex::encode(hash.finish()))),
        ];
        run.extend(files.map(|(name, digest)| (name.into(), digest.into())));
        Ok(run)
    }

    pub(super) fn buffer(&self) -> Zeroizing<Vec<u8>> {
        Zeroizing::new(vec![0; cloister_vault::MAX_CHUNK_LEN])
    }
}

/// The SHA-256 of the model's tokenizer, in hex.
fn tokenizer(model: &Model, file: &Reader) -> Result<String, Error> {
    let (section, _) = model.attachment(Attachment::TOKENIZER).ok_or_else(|| {
        Error::Unfit(
            "the data are text, but the model has no tokenizer; give its whole folder".into(),
        )
    })?;
    let mut hash = Context::new(&SHA256);
    file.stream(section, &mut vec![0; cloister_vault::MAX_CHUNK_LEN], |bytes| {
        hash.update(bytes);
        Ok::<_, Error>(())
    })?;
    Ok(hex::encode(hash.finish()))
}

/// Lowers the model without the nodes that restore its targets' units. Also returns the offset and
/// the factor that standardise each target, if it has such nodes.
fn lower(
    model: &mut Model,
    set: &DataSet,
    settings: &Settings,
) -> Result<(Network, Vec<[f32; 2]>), Error> {
    if !model.table.restores_units {
        return Ok((Network::of(model, set, settings)?, Vec::new()));
    }
    let operand = |node: &cloister_graph::Node, operator: &str| -> Option<Vec<f32>> {
        let name = node.inputs.get(1).filter(|_| node.operator == operator)?;
        let constant = model.constants.iter().find(|it| it.name == *name)?;
        let (DType::Float32, Data::Inline(bytes)) = (constant.dtype, &constant.data) else {
            return None;
        };
        Some(bytes.as_chunks().0.iter().map(|&word| f32::from_le_bytes(word)).collect())
    };
    let scales = match (&model.nodes[..], &model.outputs[..]) {
        ([.., scale, shift], [_]) => operand(shift, "Add").zip(operand(scale, "Mul")),
        _ => None,
    };
    let unfit = || Error::Unfit("the model no longer ends in the scaling of its targets".into());
    let (means, deviations) = scales.ok_or_else(unfit)?;
    let last = model.nodes.split_off(model.nodes.len() - 2);
    let output = std::mem::replace(&mut model.outputs[0].name, last[0].inputs[0].clone());
    let network = Network::of(model, set, settings)?;
    model.outputs[0].name = output;
    model.nodes.extend(last);
    if [means.len(), deviations.len()] != [network.outputs(); 2] {
        return Err(unfit());
    }
    Ok((network, means.into_iter().zip(deviations).map(|(m, d)| [m, d.recip()]).collect()))
}
