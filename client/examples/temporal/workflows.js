import {
  CancellationScope,
  condition,
  defineQuery,
  defineSignal,
  proxyActivities,
  setHandler,
} from "@temporalio/workflow";

// Activities run on the workflow's own task queue, and so on the machine that holds its session.
const { addThought, endSession } = proxyActivities({
  startToCloseTimeout: "1 minute",
  retry: { maximumAttempts: 3 },
});

export const approve = defineSignal("approve");
export const isWaiting = defineQuery("isWaiting");

/**
 * Plans, waits for approval, then acts: three activities on one MCP session.
 *
 * @param {string} tenant
 * @returns {Promise<string[]>} the server's final history
 */
export async function planAndAct(tenant) {
  let waiting = false;
  let approved = false;

  setHandler(isWaiting, () => waiting);
  setHandler(approve, () => {
    approved = true;
  });

  try {
    await addThought(tenant, `${tenant}: observe`);
    await addThought(tenant, `${tenant}: plan`);
    waiting = true;
    await condition(() => approved);
    return await addThought(tenant, `${tenant}: act`);
  } finally {
    await CancellationScope.nonCancellable(endSession);
  }
}
