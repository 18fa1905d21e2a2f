//! Fills reserved room with tasks that are expected to be gone before it is needed.

use crate::lines::Ask;
use crate::place::{Draft, Places};
use crate::tree::ROOT;
use crate::vector::Vector;
use crate::{Role, Scheduler};

impl Scheduler {
    /// Starts one guest. Returns whether there was any.
    pub(crate) fn backfill_next(&mut self) -> bool {
        while let Some(id) = self.reservations.inviting.pop_first() {
            if let Some((ask, places)) = self.find_guest(id) {
                let guest = self.grant(ask, &places);
                self.holds.all[guest].guest_of = Some(id);
                self.reservations.all[id].guests.push(guest);
                self.reservations.dirty.insert(id);
                return true;
            }
        }
        false
    }

    fn find_guest(&self, id: usize) -> Option<(usize, Places)> {
        let reservation = &self.reservations.all[id];
        let is_welcome = |ask: &Ask| {
            let leaves_in_time =
                ask.request.estimate.is_some_and(|estimate| self.now + estimate <= reservation.start.0);
            let has_room = |(gate, room): (usize, Vector)| {
                let branch = &self.tree.branches[gate];
                self.classes.all[ask.class].size.fits_in(&if branch.gate == Some(id) {
                    room
                } else {
                    room - branch.kept
                })
            };
            leaves_in_time
                && ask.reservation.is_none()
                && ask.request.ticket.role != Role::Gang
                && self.tree.rooms(ask.lane, false).all(has_room)
        };
        // Beneath a gate, requests are hidden from the root.
        let tops = || reservation.gates.iter().copied().chain([ROOT]);
        let on_its_nodes = reservation.needs.iter().find_map(|&(node, _)| {
            let classes = self.classes.on_node(node, &self.cluster.nodes[node].unpromised());
            let places = Places::from([(0, node)]);
            let keeps_rules =
                |ask: &Ask| ask.request.parts[0].placement.is_none() || Draft::new(self, ask).allows(&places);
            let guest = tops()
                .find_map(|top| self.first(top, &classes, |ask| is_welcome(ask) && keeps_rules(ask)))?;
            Some((guest, places))
        });
        on_its_nodes.or_else(|| {
            reservation.gates.iter().find_map(|&gate| {
                let classes =
                    self.classes.within(&self.tree.branches[gate].room()).and(&self.classes.fitting);
                let guest = self.first(gate, &classes, is_welcome)?;
                Some((
                    guest,
                    Draft::new(self, &self.asks[guest]).on_available_room(self.cluster.cursor).ok()?,
                ))
            })
        })
    }
}
