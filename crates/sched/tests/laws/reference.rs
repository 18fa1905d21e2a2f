//! The rules, written the slow and obvious way: everything is recounted from the books each time.

use neap_sched::{Job, Part, Request};
use neap_spec::{Limit, Node, QueuePath, Resources};

use crate::world::{Task, World};

fn sum<'a>(all: impl Iterator<Item = &'a Resources>) -> Resources {
    let mut sum = Resources::default();
    all.for_each(|resources| sum += resources);
    sum
}

impl World {
    pub fn used(&self, counts: impl Fn(&Task) -> bool) -> Resources {
        sum(self.running.values().filter(|task| counts(task)).map(|task| &task.resources))
    }

    fn total(&self) -> Resources {
        sum(self.nodes.iter().map(|node| &node.size))
    }

    pub fn is_within_limits(&self, job: &Job, more: &Resources) -> bool {
        let allows = |limit: &Limit, counts: &dyn Fn(&Task) -> bool| {
            let (used, total) = (self.used(counts), self.total());
            let after = sum([&used, more].into_iter());
            let most = limit.cap(&after, &total);
            // A limit that was lowered beneath what is in use keeps out only what needs that resource.
            after.cpu <= most.cpu && more.named.keys().all(|name| after.named[name] <= most.named[name])
        };
        let per_user =
            job.queue.lineage().map(|path| &self.queues[&path].per_user).find(|limit| !limit.is_empty());
        job.queue
            .lineage()
            .all(|path| allows(&self.queues[&path].max, &|task| task.job.queue.is_within(&path)))
            && per_user.is_none_or(|limit| {
                allows(limit, &|task| task.job.queue == job.queue && task.job.user == job.user)
            })
    }

    pub fn has_room(&self, node: &Node, request: &Request, step: usize) -> bool {
        let (part, mut after) = (&request.parts[step], self.used(|task| task.node == node.name));
        after.named.retain(|name, _| part.resources.named.contains_key(name));
        after += &part.resources;
        let is_sibling = |task: &&Task| {
            task.request.ticket == request.ticket
                && task.node == node.name
                && task.resources == part.resources
        };
        let keeps_rules = part.placement.as_ref().is_none_or(|placement| {
            placement.nodes.required.mismatches(node).count() == 0
                && (placement.max_per.is_empty()
                    || request.parts.len() > 1
                    || self.running.values().filter(is_sibling).count() == 0)
        });
        after.fits_in(&node.size) && keeps_rules
    }

    /// For a request that is no gang.
    pub fn fits(&self, job: &Job, request: &Request) -> bool {
        self.is_within_limits(job, &request.parts[0].resources)
            && self.nodes.iter().any(|node| self.has_room(node, request, 0))
    }

    /// By trying every node for every member, on an empty cluster.
    pub fn gang_fits_alone(&self, job: &Job, request: &Request) -> bool {
        let members: Vec<_> =
            request.parts.iter().flat_map(|part| (0..part.count).map(move |_| part)).collect();
        let holds = |node: &Node, here: Vec<&Part>| {
            let keeps_rules = |part: &&Part| {
                let placement = part.placement.as_ref().unwrap();
                placement.nodes.required.mismatches(node).count() == 0
                    && (placement.max_per.is_empty()
                        || here.iter().filter(|other| other.step == part.step).count() == 1)
            };
            here.iter().all(keeps_rules) && sum(here.iter().map(|part| &part.resources)).fits_in(&node.size)
        };
        let nodes = self.nodes.len();
        let works = |digits: usize| {
            let on = |node| {
                (0..).zip(&members).filter(move |(member, _)| digits / nodes.pow(*member) % nodes == node)
            };
            (0..nodes).all(|node| holds(&self.nodes[node], on(node).map(|(_, part)| *part).collect()))
        };
        self.is_within_limits(job, &sum(members.iter().map(|part| &part.resources)))
            && (0..nodes.pow(members.len() as u32)).any(works)
    }

    /// Whether hierarchical dominant-resource fairness allows the next task to be in this queue: at each
    /// level, no rival that has a task that fits is further below its weighted share.
    pub fn is_turn_of(&self, queue: &QueuePath) -> bool {
        let fitting: Vec<_> =
            self.waiting.values().filter(|(job, request, _)| self.fits(job, request)).collect();
        let total = self.total();
        // A contender is a child queue, or with `None`, the parent's own work.
        let is_fair_under = |parent: Option<QueuePath>| {
            let contender = |queue: &QueuePath| queue.lineage().find(|path| path.parent() == parent);
            let beneath: Vec<_> = fitting
                .iter()
                .filter(|(job, ..)| parent.as_ref().is_none_or(|parent| job.queue.is_within(parent)))
                .collect();
            let wants_gpus =
                beneath.iter().any(|(_, request, _)| !request.parts[0].resources.named.is_empty());
            let share = |child: Option<QueuePath>| {
                let used = self.used(|task| {
                    child.as_ref().map_or(Some(&task.job.queue) == parent.as_ref(), |child| {
                        task.job.queue.is_within(child)
                    })
                });
                let gpus =
                    used.named.iter().filter(|_| wants_gpus).map(|(name, count)| (*count, total.named[name]));
                let fractions =
                    [(used.cpu.0, total.cpu.0), (used.memory.0, total.memory.0)].into_iter().chain(gpus);
                let weight = child.map_or(1.0, |child| self.queues[&child].weight.0 as f64 / 1000.0);
                fractions.map(|(used, total)| used as f64 / total as f64).fold(0.0, f64::max) / weight
            };
            beneath.iter().all(|(job, ..)| share(contender(queue)) <= share(contender(&job.queue)) + 1e-12)
        };
        queue.lineage().map(Some).chain([None]).all(is_fair_under)
    }
}
