//! Digests the records that a reducer is given, and checks their order independently of the merge.

use std::cmp::Ordering::{Equal, Less};

use super::partition_report::PartitionReport;
use crate::Order;
use crate::job::digest::Digester;

pub struct Audit {
    digester: Digester,
    order: Order,
    previous_key: Option<Vec<u8>>,
    misplaced: u64,
}

impl Audit {
    pub fn new(order: Order) -> Self {
        Self { digester: Digester::default(), order, previous_key: None, misplaced: 0 }
    }

    #[inline(never)]
    pub fn add(&mut self, key: &[u8], value: &[u8], starts_group: bool) {
        self.digester.add(key, value);
        let step = self
            .previous_key
            .as_ref()
            .map_or(Some(Less), |previous| self.order.compare(previous, key));
        self.misplaced += u64::from(step != Some(if starts_group { Less } else { Equal }));
        key.clone_into(self.previous_key.get_or_insert_default());
    }

    pub fn record_in(self, report: &mut PartitionReport) {
        (report.digests, report.misplaced) = (Some(self.digester.finish()), self.misplaced);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_descent_a_split_group_and_a_joined_one_are_each_misplaced() {
        let misplaced = |key: &[u8], starts_group| {
            let mut audit = Audit::new(Order::raw());
            audit.add(b"b", b"", true);
            audit.add(key, b"", starts_group);
            audit.misplaced
        };
        assert_eq!([misplaced(b"c", true), misplaced(b"b", false)], [0, 0]);
        assert_eq!(
            [misplaced(b"a", true), misplaced(b"b", true), misplaced(b"c", false)],
            [1, 1, 1]
        );
    }
}
