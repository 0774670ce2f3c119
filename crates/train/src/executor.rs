//! Runs planned programs: owns the memory pool, and moves tiles to and from the spill.

use std::path::Path;

use cloister_engine::Pool;
use cloister_vault::{Spill, SpillHandle};

use crate::Error;
use crate::plan::{Plan, Residency};
use crate::program::{Action, MAX_OPERANDS, PersistentTiles, Program, Tile};

const PLANNED: &str = "a plan that spills has a folder";

pub(crate) type Operands<'a> = [&'a mut [f32]; MAX_OPERANDS];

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
}

impl Executor {
    pub fn new(
        programs: Vec<(Program, Plan)>,
        persistent: &PersistentTiles,
        residency: Residency,
        folder: Option<&Path>,
    ) -> Result<Self, Error> {
        let mut pool = Pool::default();
        pool.extend(4 * programs.iter().map(|(_, plan)| plan.len).max().unwrap_or(0), 0)?;
        let counts = [persistent.lens.len()]
            .into_iter()
            .chain(programs.iter().map(|(program, _)| program.lens.len()));
        Ok(Self {
            pool,
            spill: folder.map(Spill::create).transpose()?,
            receipts: counts.map(|count| vec![None; count]).collect(),
            programs,
            persistent: persistent.lens.clone(),
            offsets: (residency == Residency::Resident).then(|| persistent.offsets()),
        })
    }

    /// Runs program `number`, calling `work` for each action. After an error, the persistent tiles
    /// may be half updated.
    pub fn run(
        &mut self,
        number: usize,
        mut work: impl FnMut(&Action, Operands) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let (program, plan) = &self.programs[number];
        let floats: &mut [f32] = bytemuck::cast_slice_mut(self.pool.bytes());
        let list = |tile: Tile| if tile < self.persistent.len() { 0 } else { 1 + number };
        for (action, uses) in program.actions.iter().zip(&plan.uses) {
            let places = || {
                action.tiles.iter().zip(uses).map(|(&tile, used)| {
                    (tile, used, used.offset..used.offset + program.lens[tile])
                })
            };
            for (tile, _, range) in places().filter(|(_, used, _)| used.fetches) {
                let receipt = self.receipts[list(tile)][tile].expect("it was spilled");
                self.spill
                    .as_ref()
                    .expect(PLANNED)
                    .get(receipt, bytemuck::cast_slice_mut(&mut floats[range]))?;
            }
            let mut ranges = [const { 0..0 }; MAX_OPERANDS];
            ranges.iter_mut().zip(places()).for_each(|(to, (.., range))| *to = range);
            work(action, floats.get_disjoint_mut(ranges).expect("a plan keeps its tiles apart"))?;
            for (tile, _, range) in places().filter(|(_, used, _)| used.spills) {
                let receipt = &mut self.receipts[list(tile)][tile];
                *receipt = Some(
                    self.spill
                        .as_mut()
                        .expect(PLANNED)
                        .put(bytemuck::cast_slice_mut(&mut floats[range]), *receipt)?,
                );
            }
        }
        Ok(())
    }

    /// Initialises a persistent tile: `fill` gets its bytes, zeroed. Call it only between steps.
    pub fn set(
        &mut self,
        tile: Tile,
        fill: impl FnOnce(&mut [u8]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let start = self.offsets.as_ref().map_or(0, |offsets| offsets[tile]);
        let bytes = &mut self.pool.bytes()[4 * start..][..4 * self.persistent[tile]];
        bytes.fill(0);
        fill(bytes)?;
        if self.offsets.is_none() {
            self.receipts[0][tile] =
                Some(self.spill.as_mut().expect(PLANNED).put(bytes, self.receipts[0][tile])?);
        }
        Ok(())
    }

    /// Reads a persistent tile. Call it only between steps.
    pub fn get(&mut self, tile: Tile) -> Result<&[u8], Error> {
        let start = self.offsets.as_ref().map_or(0, |offsets| offsets[tile]);
        let bytes = &mut self.pool.bytes()[4 * start..][..4 * self.persistent[tile]];
        if let Some(receipt) = self.receipts[0][tile] {
            self.spill.as_ref().expect(PLANNED).get(receipt, bytes)?;
        }
        Ok(bytes)
    }
}
