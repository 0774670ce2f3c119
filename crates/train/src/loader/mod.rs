//! Loads examples from a sealed data set. Each is decrypted only when its batch needs it.

mod texts;

use cloister_graph::{DType, DataSet, FittedTable, Labels, Model, Preprocess, Target, splitmix64};
use cloister_kernels::{ImageLayout, ImageShape, LANES};
use cloister_vault::{Error as VaultError, Kind, Reader};

use crate::Error;
use crate::augmentation::{Augmentation, StoredImage, Variation};
use crate::columns::{ColumnMap, match_classes};
use crate::source::SealedInput;

/// Classes are matched by name up to this many. Beyond that, their order must agree.
const MAX_MATCHED_CLASSES: usize = 4096;
const REFIT: &str = "add --new-head, or in a cfg change the last layer";

pub(crate) struct DataLoader {
    /// The set's files. There are several only if several owners' sets are pooled.
    parts: Vec<Part>,
    pub set: DataSet,
    input: ImageShape,
    channels_last: bool,
    /// Whether the model takes its channels in BGR order.
    is_reversed: bool,
    /// The factor and the shift that normalise the input, either for each channel or one for all.
    scales: Vec<[f32; 2]>,
    /// The offset and the factor that standardise each target, if the model restores their units.
    target_scales: Vec<[f32; 2]>,
    /// The model's index of each of the set's classes, if their orders differ.
    classes: Vec<f32>,
    augmentation: Augmentation,
}

struct Part {
    reader: Reader,
    count: u64,
    /// The bytes from one record to the next, which is a whole number of chunks.
    stride: usize,
    /// The tokens in each of its examples, if they are texts.
    text_len: Option<usize>,
    /// The file's own columns, until they are matched with the model's.
    table: Option<FittedTable>,
    columns: Option<ColumnMap>,
}

impl DataLoader {
    /// Reads the set's description. Call [`Self::fit`] before loading examples.
    pub fn open(SealedInput { blob, path, key }: SealedInput) -> Result<Self, Error> {
        let (reader, description) = Reader::of(blob, &path, &key, Kind::Data)?;
        let set = DataSet::decode(&description).map_err(|problem| {
            VaultError::unsuitable(&path, format!("is not a usable data set: {problem}"))
        })?;
        let stride = set.record_bytes().next_multiple_of(reader.chunk_len());
        if !reader.section_lens().map(Some).eq([set.count.checked_mul(stride as u64)]) {
            return Err(
                VaultError::unsuitable(&path, "does not have the examples that it lists").into()
            );
        }
        let input = ImageShape { batch: 1, channels: 0, height: 0, width: 0 };
        Ok(Self {
            parts: vec![Part {
                reader,
                count: set.count,
                stride,
                text_len: set.text.as_ref().map(|_| set.shape[1]),
                table: set.table.clone(),
                columns: None,
            }],
            set,
            input,
            channels_last: false,
            is_reversed: false,
            scales: Vec::new(),
            target_scales: Vec::new(),
            classes: Vec::new(),
            augmentation: Augmentation::default(),
        })
    }

    /// Appends the examples of a set with the same type, shape and classes.
    pub fn pool(mut self, other: Self) -> Result<Self, Error> {
        let (own, set) = (&mut self.set, &other.set);
        let target = match (own.target, set.target) {
            (Target::Class(a), Target::Class(b)) => Some(Target::Class(a.max(b))),
            (a, b) => (a == b).then_some(a),
        };
        // The columns of tables are matched by name later, and texts are padded alike.
        let form = |set: &DataSet| {
            let layout = (set.table.is_none() && set.text.is_none())
                .then(|| (set.shape.clone(), set.columns.clone()));
            (set.dtype, set.scale, layout, set.text.clone())
        };
        let Some(target) = target.filter(|_| form(own) == form(set) && own.labels == set.labels)
        else {
            let [first, second] =
                [&self, &other].map(|loader| loader.parts[0].reader.path().display());
            return Err(Error::Unfit(format!(
                "{second} has another type, shape, scale, tokenizer, columns or classes than {first}; seal both alike, with the same --labels"
            )));
        };
        (own.target, own.count) = (target, own.count + set.count);
        self.parts.extend(other.parts);
        Ok(self)
    }

    /// Copies the class names into `model`, and sets the preprocessing that makes a photo look like
    /// this set's examples.
    pub fn describe(&self, model: &mut Model, input: ImageShape, outputs: usize) {
        if (1..=outputs).contains(&self.set.labels.len()) {
            model.labels = self.set.labels.clone();
            for class in model.labels.len()..outputs {
                model.labels.push(&format!("unused class {class}"));
            }
        }
        if let Some(table) = &self.set.table {
            // A given model may have been trained on plain numbers, and its callers may send them.
            let fitted =
                table.recipe(table.is_plain().then(|| self.set.scale.unwrap_or(1.0) as f32));
            if model.table.columns.is_empty() {
                model.table.columns = fitted.columns;
            }
            model.table.targets = fitted.targets;
        }
        if self.set.has_pixels() && matches!(input.channels, 1 | 3) && input.height > 1 {
            let size = [input.height, input.width].map(|edge| edge as u32);
            let mut steps = model.preprocess.take().unwrap_or_else(|| Preprocess::filling(size));
            steps.scale = self.set.scale.unwrap_or(steps.scale);
            model.preprocess = Some(steps).filter(|steps| steps.validate().is_ok());
        }
    }

    /// Renumbers the classes of a table or of texts as in `known`, if that has all of them.
    pub fn adopt_classes(&mut self, known: &Labels) {
        let own = &self.set.labels;
        if (self.set.table.is_some() || self.set.text.is_some())
            && own != known
            && self.set.target == Target::Class(own.len())
            && own.len().max(known.len()) <= MAX_MATCHED_CLASSES
            && let Some(classes) = match_classes(own, known)
        {
            (self.classes, self.set.labels) = (classes, known.clone());
            self.set.target = Target::Class(known.len());
        }
    }

    /// Matches each file's columns with the model's. Returns whether examples are to be encoded.
    fn match_columns(&mut self, model: &Model) -> Result<bool, Error> {
        let (recipe, table) = (&model.table, self.set.table.as_ref());
        let is_plain = table.is_none_or(FittedTable::is_plain);
        if (recipe.columns.is_empty() && is_plain) || (table.is_none() && !recipe.changes_rows()) {
            return Ok(false);
        }
        for part in &mut self.parts {
            self.set.table = part.table.take();
            let map = match recipe.columns.is_empty() {
                true => Err("has categories or missing values, unlike the training set".into()),
                false => ColumnMap::new(recipe, &self.set),
            };
            let unfit =
                |problem| Error::Unfit(format!("{} {problem}", part.reader.path().display()));
            part.columns = Some(map.map_err(unfit)?);
        }
        self.set.shape = vec![recipe.width()];
        Ok(true)
    }

    /// Whether its examples are encoded by the model's recipe.
    pub fn has_matched_columns(&self) -> bool {
        self.parts[0].columns.is_some()
    }

    /// Checks that the examples and targets fit the model, and works out how to convert them.
    /// `target_scales` has the offset and the factor that standardise each target, if any.
    pub fn fit(
        &mut self,
        model: &Model,
        (input, outputs): (ImageShape, usize),
        target_scales: &[[f32; 2]],
    ) -> Result<(), Error> {
        let is_encoded = self.match_columns(model)?;
        let ImageShape { channels, height, width, .. } = input;
        let squeezed =
            |shape: &[usize]| shape.iter().copied().filter(|&len| len > 1).collect::<Vec<_>>();
        let (own, wanted) = (squeezed(&self.set.shape), squeezed(&[channels, height, width]));
        let is_flat = own.len().min(wanted.len()) == 1
            && own.iter().product::<usize>() == input.len(ImageLayout::Plain);
        self.channels_last = own != wanted && own == squeezed(&[height, width, channels]);
        let unfit = |problem: String| {
            Err(Error::Unfit(format!("{} {problem}", self.parts[0].reader.path().display())))
        };
        if own != wanted && !is_flat && !self.channels_last {
            return unfit(format!(
                "has examples of shape {:?}, but the model takes {:?}; change the model's input (`inputs` in a cfg), or for photos, seal them with --size and --channels",
                self.set.shape,
                if input.pixels() == 1 { vec![channels] } else { vec![channels, height, width] }
            ));
        }
        match self.set.target {
            Target::Class(classes) if classes > outputs => {
                return unfit(format!(
                    "has {classes} classes, but the model has {outputs} outputs; {REFIT}. If the target is a \
                     quantity rather than a class, seal the data with --regression"
                ));
            }
            Target::Values(values) if values != outputs => {
                return unfit(format!(
                    "has {values} targets for each example, but the model has {outputs} outputs; {REFIT}"
                ));
            }
            Target::Class(_) if !target_scales.is_empty() => {
                return unfit("has classes, but the model predicts quantities".into());
            }
            _ => self.target_scales = target_scales.into(),
        }
        let is_pixels = self.set.has_pixels();
        self.scales =
            vec![[self.set.scale.unwrap_or(if is_pixels { 1.0 / 255.0 } else { 1.0 }) as f32, 0.0]];
        if is_encoded {
            self.scales = vec![[1.0, 0.0]];
        }
        if let Some(steps) =
            model.preprocess.as_ref().filter(|_| is_pixels && matches!(channels, 1 | 3))
        {
            let scale = |channel: usize| {
                let [mean, deviation] =
                    [&steps.mean, &steps.std].map(|list| list[channel % list.len()]);
                [(steps.scale / deviation) as f32, (-mean / deviation) as f32]
            };
            (self.scales, self.is_reversed) = ((0..channels).map(scale).collect(), steps.bgr);
        }
        if self.set.dtype == DType::Uint16 {
            self.scales
                .iter_mut()
                .for_each(|[factor, _]| *factor /= Preprocess::RATIO_16_TO_8_BIT as f32);
        }
        self.input = input;
        Ok(())
    }

    /// Makes [`Self::variation`] draw changes. Call it after [`Self::fit`].
    pub fn augment(&mut self, augmentation: Augmentation) -> Result<(), Error> {
        let has_colours = self.set.has_pixels() && matches!(self.input.channels, 1 | 3);
        augmentation.check(self.sides(), has_colours).map_err(Error::Unfit)?;
        self.augmentation = augmentation;
        Ok(())
    }

    /// The changes to the example at `position` in the run, if it is augmented.
    pub fn variation(&self, position: u64, seed: u64) -> Option<Variation> {
        self.augmentation.draw(seed, position, self.sides())
    }

    fn sides(&self) -> [usize; 2] {
        [self.input.height, self.input.width]
    }

    pub fn digest(&self) -> cloister_vault::Digest {
        self.parts[0].reader.digest()
    }

    /// The digest of each of its files, with commas between them.
    pub fn all_digests(&self) -> String {
        Vec::from_iter(self.parts.iter().map(|part| part.reader.digest().to_string())).join(",")
    }

    /// The floats of buffer that decrypting and encoding one record needs.
    pub fn record_len(&self) -> usize {
        let encoded = |part: &Part| part.columns.as_ref().map_or(0, |map| map.width);
        self.parts.iter().map(|part| part.stride.div_ceil(4) + encoded(part)).fold(0, usize::max)
    }

    /// The floats in one example's stored target.
    pub fn target_len(&self) -> usize {
        self.set.target.stored_values()
    }

    /// The index of the example at `position` in an endless sequence of epochs. With a `seed`, each
    /// epoch is shuffled differently by a Feistel network, which needs no table.
    pub fn example(&self, position: u64, seed: Option<u64>) -> u64 {
        let (epoch, mut index) = (position / self.set.count, position % self.set.count);
        let Some(key) = seed.map(|seed| splitmix64(splitmix64(seed, 0), epoch)) else {
            return index;
        };
        let half = self.set.count.ilog2() / 2 + 1;
        let mask = (1 << half) - 1;
        loop {
            let (mut left, mut right) = (index >> half, index & mask);
            for round in 0..6 {
                (left, right) = (right, left ^ splitmix64(key, right << 3 | round) & mask);
            }
            index = left << half | right;
            if index < self.set.count {
                return index;
            }
        }
    }

    /// Decrypts `example` into `record`, and converts it into `input` and `target`.
    pub fn load(
        &self,
        (mut example, variation): (u64, Option<Variation>),
        [input, target, record]: [&mut [f32]; 3],
    ) -> Result<(), Error> {
        let mut parts = self.parts.iter();
        let Part { reader, stride, columns, text_len, .. } = loop {
            match parts.next().expect("the example is in the set") {
                part if example < part.count => break part,
                part => example -= part.count,
            }
        };
        reader.read(
            0,
            example * *stride as u64,
            &mut bytemuck::cast_slice_mut(record)[..*stride],
        )?;
        let (record, spare) = record.split_at_mut(stride.div_ceil(4));
        let (stored, mut values) = record.split_at(target.len());
        target.copy_from_slice(stored);
        for (value, [offset, factor]) in target.iter_mut().zip(&self.target_scales) {
            *value = (*value - offset) * factor;
        }
        for (own, &class) in (0_u16..).zip(&self.classes) {
            target[0] = if stored[0] == f32::from(own) { class } else { target[0] };
        }
        if let Some(map) = columns {
            map.encode(values, &mut spare[..map.width]);
            values = spare;
        }
        match self.set.dtype {
            DType::Int32 => self.load_text(text_len.expect("it is text"), values, input),
            DType::Uint8 => self.convert(bytemuck::cast_slice::<_, u8>(values), variation, input),
            DType::Uint16 => self.convert(bytemuck::cast_slice::<_, u16>(values), variation, input),
            _ => self.convert(values, variation, input),
        }
        Ok(())
    }

    fn convert<T: Copy + Into<f32>>(
        &self,
        values: &[T],
        variation: Option<Variation>,
        input: &mut [f32],
    ) {
        let (channels, pixels) = (self.input.channels, self.input.pixels());
        input.fill(0.0);
        if let Some(variation) = variation {
            let [across, step] = if self.channels_last { [1, channels] } else { [pixels, 1] };
            let value =
                |channel: usize, pixel: usize| values[channel * across + pixel * step].into();
            let white = if self.set.dtype == DType::Uint16 { 65535.0 } else { 255.0 };
            let (image, blocks) = (
                StoredImage { channels, sides: self.sides(), white, value },
                input.as_chunks_mut::<LANES>().0,
            );
            return variation.apply(&image, |stored, pixel, value| {
                let channel = if self.is_reversed { channels - 1 - stored } else { stored };
                let [factor, shift] = self.scales[channel % self.scales.len()];
                let block = &mut blocks[channel / LANES * self.input.plane_stride() + pixel];
                block[channel % LANES] = value * factor + shift;
            });
        }
        for channel in 0..channels {
            let ([factor, shift], from) = (
                self.scales[channel % self.scales.len()],
                if self.is_reversed { channels - 1 - channel } else { channel },
            );
            let (first, step) =
                if self.channels_last { (from, channels) } else { (from * pixels, 1) };
            let plane = &mut input.as_chunks_mut::<LANES>().0
                [channel / LANES * self.input.plane_stride()..][..pixels];
            for (block, &value) in plane.iter_mut().zip(values[first..].iter().step_by(step)) {
                block[channel % LANES] = value.into() * factor + shift;
            }
        }
    }
}
