//! Runs planned programs: owns the memory pool, and moves tiles to and from the spill.

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;

use bytemuck::cast_slice_mut;
use cloister_engine::Pool;
use cloister_vault::{MAX_CHUNK_LEN, Reader, Spill, SpillHandle};
use zeroize::Zeroizing;

use crate::Error;
use crate::plan::{Plan, Residency};
use crate::program::{Action, MAX_OPERANDS, PersistentTiles, Program, Tile};

const PLANNED: &str = "a plan that spills has a folder";

/// An action's outputs and its inputs. Those that it lacks are empty.
pub(crate) type Writes<'a> = [&'a mut [f32]; 3];
pub(crate) type Reads<'a> = [&'a [f32]; MAX_OPERANDS - 1];

pub(crate) struct Executor {
    pool: Pool,
    /// `None` only if no plan spills.
    spill: Option<Spill>,
    /// Where each tile was last spilled. List 0 is for the persistent tiles, and list `n + 1` for
    /// the other tiles of program `n`.
    receipts: Vec<Vec<Option<SpillHandle>>>,
    programs: Vec<(Program, Plan)>,
    /// The length of each persistent tile.
    persistent: Vec<usize>,
    /// The offset of each persistent tile, if they are resident.
    offsets: Option<Vec<usize>>,
    initial: InitialValues,
}

/// What a persistent tile holds until it is first written: frozen weights, or else zeros.
struct InitialValues {
    frozen: HashMap<Tile, (usize, Range<usize>)>,
    buffer: Zeroizing<Vec<u8>>,
}

impl Executor {
    /// `model` has the frozen weights.
    pub fn new(
        programs: Vec<(Program, Plan)>,
        (persistent, model): (&PersistentTiles, &Reader),
        residency: Residency,
        folder: Option<&Path>,
    ) -> Result<Self, Error> {
        let mut pool = Pool::default();
        let largest = persistent.lens.iter().copied().fold(0, usize::max);
        pool.extend(4 * programs.iter().map(|(_, plan)| plan.len).fold(largest, usize::max), 0)?;
        let buffer = Zeroizing::new(vec![0; MAX_CHUNK_LEN]);
        let mut initial = InitialValues { frozen: persistent.frozen.clone(), buffer };
        let offsets = (residency == Residency::Resident).then(|| persistent.offsets());
        for (tile, offset) in offsets.iter().flatten().enumerate() {
            initial.load(
                tile,
                model,
                &mut pool.bytes()[4 * offset..][..4 * persistent.lens[tile]],
            )?;
        }
        let counts = [persistent.lens.len()]
            .into_iter()
            .chain(programs.iter().map(|(program, _)| program.lens.len()));
        Ok(Self {
            pool,
            spill: folder.map(Spill::create).transpose()?,
            receipts: counts.map(|count| vec![None; count]).collect(),
            programs,
            persistent: persistent.lens.clone(),
            offsets,
            initial,
        })
    }

    pub fn program(&self, number: usize) -> &Program {
        &self.programs[number].0
    }

    /// Runs the first `count` actions of program `number`, calling `work` for each. After an error,
    /// the persistent tiles may be half updated.
    pub fn run(
        &mut self,
        (number, count): (usize, usize),
        model: &Reader,
        mut work: impl FnMut(&Action, Writes, Reads) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let (program, plan) = &self.programs[number];
        let floats: &mut [f32] = cast_slice_mut(self.pool.bytes());
        let list = |tile: Tile| if tile < self.persistent.len() { 0 } else { 1 + number };
        for (action, uses) in program.actions[..count].iter().zip(&plan.uses) {
            let places = || {
                action.tiles.iter().zip(uses).map(|(&tile, used)| {
                    (tile, used, used.offset..used.offset + program.lens[tile])
                })
            };
            for (tile, _, range) in places().filter(|(_, used, _)| used.fetches) {
                let bytes = cast_slice_mut(&mut floats[range]);
                match self.receipts[list(tile)][tile] {
                    Some(receipt) => self.spill.as_ref().expect(PLANNED).get(receipt, bytes)?,
                    None => self.initial.load(tile, model, bytes)?,
                }
            }
            let mut ranges = [const { 0..0 }; MAX_OPERANDS];
            ranges.iter_mut().zip(places()).for_each(|(to, (.., range))| *to = range);
            let (writes, reads) = operands(action, floats, ranges);
            work(action, writes, reads)?;
            for (tile, _, range) in places().filter(|(_, used, _)| used.spills) {
                let (spill, receipt) = (self.spill.as_mut(), &mut self.receipts[list(tile)][tile]);
                *receipt =
                    Some(spill.expect(PLANNED).put(cast_slice_mut(&mut floats[range]), *receipt)?);
            }
        }
        Ok(())
    }

    /// Initialises a persistent tile: `fill` gets it zeroed. Call it only between steps.
    pub fn set(
        &mut self,
        tile: Tile,
        fill: impl FnOnce(&mut [f32]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let start = self.offsets.as_ref().map_or(0, |offsets| offsets[tile]);
        let bytes = &mut self.pool.bytes()[4 * start..][..4 * self.persistent[tile]];
        bytes.fill(0);
        fill(cast_slice_mut(bytes))?;
        if self.offsets.is_none() {
            self.receipts[0][tile] =
                Some(self.spill.as_mut().expect(PLANNED).put(bytes, self.receipts[0][tile])?);
        }
        Ok(())
    }

    /// Reads a persistent tile that is not frozen. Call it only between steps.
    pub fn get(&mut self, tile: Tile) -> Result<&[f32], Error> {
        let start = self.offsets.as_ref().map_or(0, |offsets| offsets[tile]);
        let bytes = &mut self.pool.bytes()[4 * start..][..4 * self.persistent[tile]];
        match self.receipts[0][tile] {
            Some(receipt) => self.spill.as_ref().expect(PLANNED).get(receipt, bytes)?,
            None if self.offsets.is_none() => bytes.fill(0),
            None => {}
        }
        Ok(cast_slice_mut(bytes))
    }
}

impl InitialValues {
    fn load(&mut self, tile: Tile, model: &Reader, bytes: &mut [u8]) -> Result<(), Error> {
        let mut filled = 0;
        if let Some((section, range)) = self.frozen.get(&tile) {
            filled = range.len();
            model.read_range(
                *section,
                range.start as u64,
                &mut bytes[..filled],
                &mut self.buffer,
            )?;
        }
        bytes[filled..].fill(0);
        Ok(())
    }
}

fn operands<'a>(
    action: &Action,
    pool: &'a mut [f32],
    ranges: [Range<usize>; MAX_OPERANDS],
) -> (Writes<'a>, Reads<'a>) {
    let (mut writes, mut reads) = (Writes::default(), Reads::default());
    let tiles = pool.get_disjoint_mut(ranges).expect("a plan keeps its tiles apart");
    for (at, tile) in tiles.into_iter().enumerate().take(action.tiles.len()) {
        match (at.checked_sub(action.written), usize::from(action.sources[at])) {
            (None, _) => writes[at] = tile,
            (Some(read), source) if source == at => reads[read] = tile,
            (Some(read), source) => reads[read] = reads[source - action.written],
        }
    }
    (writes, reads)
}
